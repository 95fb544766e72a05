"""How busy the model's thread is. That thread writes, and any other may read."""

import time
from collections import deque


class Gauge:
    def __init__(self) -> None:
        self.waits: deque[float] = deque(maxlen=256)
        """For recent jobs, the seconds from their submission to their first step."""
        self._state: tuple[float, float | None] = (0.0, None)
        """Seconds of finished steps, and when the running one began."""
        self._read = (time.monotonic(), 0.0)

    def __enter__(self) -> None:
        self._state = (self._state[0], time.monotonic())

    def __exit__(self, *exception: object) -> None:
        self._state = (self._state[0] + self.stalled_seconds, None)

    @property
    def stalled_seconds(self) -> float:
        """Of the step that is running."""
        began = self._state[1]
        return 0.0 if began is None else time.monotonic() - began

    def take_load(self) -> float:
        """The share of the time since the last call that went into steps."""
        (done, began), now = self._state, time.monotonic()
        (then, before), self._read = self._read, (now, done + now - (now if began is None else began))
        return (self._read[1] - before) / max(now - then, 1e-9)

    def take_waits(self) -> list[float]:
        return [self.waits.popleft() for _ in range(len(self.waits))]
