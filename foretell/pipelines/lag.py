"""How far a live stream is behind, judged with no clock but this one's."""

import time
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from foretell.api.events import Flush
from foretell.api.options import SAMPLE_RATE

_KEPT = 8192  # pieces: over two minutes of the smallest frames


class Lag:
    """Audio that waits in a buffer is not seen to arrive, so it is taken to have come at speaking pace.

    Time spent waiting for the sender is not held against the stream, and a faster sender earns no credit.
    """

    def __init__(self, start: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._position, self._clock = start, clock
        self._due: deque[tuple[int, float]] = deque(maxlen=_KEPT)
        """Where each piece ends, and when it was there."""

    def watch(self, audio: Iterator[np.ndarray | Flush]) -> Iterator[np.ndarray | Flush]:
        due = asked = self._clock()
        for item in audio:
            samples, now = 0 if isinstance(item, Flush) else item.shape[1], self._clock()
            due = min(due + samples / SAMPLE_RATE + now - asked, now)
            self._position += samples
            self._due.append((self._position, due))
            yield item
            asked = self._clock()

    def behind(self, seconds: float) -> float:
        """For a result that reaches this time in the audio."""
        position, now = round(seconds * SAMPLE_RATE), self._clock()
        since = now
        for end, due in reversed(self._due.copy()):
            if end < position:
                break
            since = due
        return round(now - since, 4)
