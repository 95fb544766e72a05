"""What a load measured, whether that is good enough, and the search for the largest load that is."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from foretell.api.events import Event, Final, Partial
from foretell.api.schema import Options, option

# The generator's lag adds to every delay that it reports.
_MAX_P95_LAG, _MAX_LAG = 0.05, 0.25


@dataclass
class Timeline:
    """One stream's latencies. Arrivals, like the events' times, are in seconds since its first sample."""

    finals: list[float] = field(default_factory=list)
    """For each utterance, from the end of its last word to its final. The endpoint pause is part of it."""
    gaps: list[float] = field(default_factory=list)
    """The pieces into which an utterance's partials cut the time from its first word to the end of its last.

    The wait after the last word is left to `finals`. An utterance with no partial is one gap.
    """
    _partials: list[float] = field(default_factory=list)

    def record(self, event: Event, arrival: float) -> None:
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


@dataclass(frozen=True, kw_only=True)
class Targets(Options):
    final_seconds: float = option(1.5, "The target for p95 from the end of speech to the final.", gt=0)
    partial_seconds: float = option(1.5, "The target for the worst gap between partials.", gt=0)


@dataclass(frozen=True, kw_only=True)
class Percentiles:
    """Seconds. Percentiles are by nearest rank, so each is a value that was seen."""

    count: int
    p50: float
    p95: float
    worst: float

    @classmethod
    def of(cls, values: Iterable[float]) -> "Percentiles | None":
        if not (ordered := sorted(values)):
            return None
        p50, p95 = (ordered[math.ceil(len(ordered) * percent / 100) - 1] for percent in (50, 95))
        return cls(count=len(ordered), p50=p50, p95=p95, worst=ordered[-1])


@dataclass(frozen=True, kw_only=True)
class Level:
    """One run at a fixed number of streams. `Timeline` defines the delays."""

    streams: int
    final: Percentiles | None
    """From the end of speech to the final. None if no final had text."""
    gap: Percentiles | None
    """Between partials while speech goes on."""
    lag: Percentiles | None
    """How late the generator's event loop ran."""
    refused: int = 0
    """Streams for which the server had no room."""
    errors: tuple[str, ...] = ()
    """A message for each stream that failed in another way."""

    @property
    def valid(self) -> bool:
        """Whether the generator kept up. If not, the delays say nothing about the server."""
        return self.lag is None or (self.lag.p95 <= _MAX_P95_LAG and self.lag.worst <= _MAX_LAG)

    def misses(self, targets: Targets) -> list[str]:
        faults = {
            "streams were refused": self.refused,
            "streams failed": self.errors,
            "no speech was recognized": self.final is None,
            "finals were late": self.final and self.final.p95 > targets.final_seconds,
            "partials were too far apart": self.gap and self.gap.worst > targets.partial_seconds,
        }
        return [name for name, found in faults.items() if found]


@dataclass(frozen=True)
class Capacity:
    levels: tuple[Level, ...]
    """In the order in which they ran."""
    targets: Targets

    @property
    def valid(self) -> bool:
        return all(level.valid for level in self.levels)

    @property
    def streams(self) -> int:
        """The most that met the targets in a valid run, or 0."""
        met = (level.streams for level in self.levels if level.valid and not level.misses(self.targets))
        return max(met, default=0)


def search(run: Callable[[int], Level], targets: Targets) -> Capacity:
    """Double the streams until the targets are missed, then bisect. A run that is not valid ends it."""
    levels: list[Level] = []
    met, missed = 0, None
    while missed is None or missed - met > 1:
        streams = max(2 * met, 1) if missed is None else (met + missed) // 2
        levels.append(level := run(streams))
        if not level.valid:
            break
        if level.misses(targets):
            missed = streams
        else:
            met = streams
    return Capacity(tuple(levels), targets)
