"""What a call's events tell the metrics. Reports travel with the replies, and `metrics.py` adds them up."""

import time
from collections.abc import Iterator

from foretell.api.control import Chunk
from foretell.api.events import Final, Partial, Transcript
from foretell.api.speak import Audio, Spoken
from foretell.api.vision import Answer, Delta

Report = tuple[str, str, float]
"""A metric, its label or "", and a value."""

_FALLBACKS = ("fusion_timeout", "loop_retry", "split_retry", "window_retry")


class Reporter:
    def __init__(self) -> None:
        self._heard, self._first = time.monotonic(), True

    def heard(self) -> None:
        self._heard = time.monotonic()

    def of(self, event: object) -> Iterator[Report]:
        waited = time.monotonic() - self._heard
        if isinstance(event, Partial | Final) and event.lag:
            yield "latency", type(event).__name__.lower(), event.lag
        elif isinstance(event, Chunk | Transcript):
            yield "latency", type(event).__name__.lower(), waited
        elif isinstance(event, Delta | Audio) and self._first:
            self._first = False
            yield "latency", "first_output", waited
        if isinstance(event, Final | Transcript | Answer | Chunk | Spoken):
            yield "tokens", "", event.stats.tokens
            yield "passes", "", event.stats.passes
            yield from (("fallbacks", name, 1) for name in event.stats.lossy if name in _FALLBACKS)
        if isinstance(event, Chunk) and event.status in ("partial", "expired"):
            yield "deadline_misses", "", 1
