"""Keeps a crowd that is being refused away from Serve, where each refusal takes time from the model."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from foretell.api.status import Status

IN_A_ROW = 8
HOLD_SECONDS = 0.5


@dataclass
class _Run:
    status: Status
    length: int = 0
    asked: float = 0.0


class Refusals:
    """One application's. Once `IN_A_ROW` calls to a method are refused, one in `HOLD_SECONDS` is tried."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._runs: dict[str, _Run] = {}

    def standing(self, method: str) -> Status | None:
        """The answer to a new call, or None if a replica is to give it."""
        if (run := self._runs.get(method)) is None:
            return None
        if run.length >= IN_A_ROW and self._clock() < run.asked + HOLD_SECONDS:
            return run.status
        run.asked = self._clock()
        return None

    def add(self, method: str, status: Status) -> None:
        run = self._runs.setdefault(method, _Run(status, asked=self._clock()))
        run.status, run.length = status, run.length + 1

    def clear(self) -> None:
        """There may be room: a call was admitted, or an admitted one has ended."""
        self._runs.clear()
