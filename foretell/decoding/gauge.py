"""How busy the model's thread is. That thread writes, and any other may read."""

import time
from collections import deque


class Gauge:
    """Enter it for the length of each engine step."""

    def __init__(self) -> None:
        self.waits: deque[float] = deque(maxlen=256)
        """For recent jobs, the seconds from their submission to their first step."""
        self._state: tuple[float, float | None] = (0.0, None)
        """Seconds of finished steps, and when the running one began."""
        self._last_reading = (time.monotonic(), 0.0)

    def __enter__(self) -> None:
        self._state = (self._state[0], time.monotonic())

    def __exit__(self, *exception: object) -> None:
        self._state = (self._state[0] + self.stalled_seconds, None)

    @property
    def stalled_seconds(self) -> float:
        """How long the step that is running has taken so far."""
        began = self._state[1]
        return 0.0 if began is None else time.monotonic() - began

    def take_load(self) -> float:
        """The share of the time since the last call that went into steps."""
        (done, began), now = self._state, time.monotonic()
        busy = done if began is None else done + now - began
        (then, busy_then), self._last_reading = self._last_reading, (now, busy)
        return (busy - busy_then) / max(now - then, 1e-9)

    def take_waits(self) -> list[float]:
        return [self.waits.popleft() for _ in range(len(self.waits))]
