"""From one stream's events to its delays."""

import itertools
from dataclasses import dataclass, field

from foretell.api.events import Event, Final, Partial


@dataclass
class Timeline:
    """Arrivals are in seconds since the stream's first sample was spoken, which is also the events' scale."""

    finals: list[float] = field(default_factory=list)
    """For each utterance, from the end of its last word to its final. The endpoint pause is part of it."""
    gaps: list[float] = field(default_factory=list)
    """The pieces into which an utterance's partials cut the time from its first word to the end of its last.

    The wait after the last word is left to `finals`. An utterance with no partial is one gap.
    """
    _partials: list[float] = field(default_factory=list)

    def note(self, event: Event, arrival: float) -> None:
        if isinstance(event, Partial):
            if event.settled or event.tentative:
                self._partials.append(arrival)
        elif isinstance(event, Final):
            partials, self._partials = self._partials, []
            if not event.segments:
                return  # It withdraws partials that proved to be noise.
            # Not the final's own times, which include some silence on each side.
            start, end = event.segments[0].start, event.segments[-1].end
            self.finals.append(arrival - end)
            marks = [start, *(time for time in partials if start < time < end), end]
            self.gaps += (later - earlier for earlier, later in itertools.pairwise(marks))
