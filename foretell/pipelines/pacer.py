"""Whose partials run next. Under load, every live stream's partials thin out equally."""

import time
from concurrent.futures import Future
from typing import TypeVar

from foretell.decoding.jobs import AwaitJobs, Job, Meter, Prioritize

_SLACK = 0.25  # seconds that each step may wait for finals, until its round is due

T = TypeVar("T")


class Pacer:
    """Runs the partials of a model's streams in rounds, the earliest due first.

    A round's jobs move in step, so they share the encoder's batch and the decoder's passes. The others wait
    with no KV memory, and read their audio only when their round starts. Only jobs use it, so it has no lock.
    """

    def __init__(self, round_size: int) -> None:
        self._round_size = round_size
        self._waiting: dict[Future[float], float] = {}
        """When each job is due. Its future gets the time at which its round is."""
        self._running: set[Future[float]] = set()
        self._round_seconds = 0.0
        """The model's time that the latest round has taken."""

    def run(self, job: Job[T], meter: Meter, due: float) -> Job[T]:
        """Run a job in its turn. From `due`, on `time.monotonic()`, it goes ahead of finals."""
        turn = Future[float]()
        self._waiting[turn] = due
        try:
            yield None  # jobs that arrived during the same step join the same round
            self._start_round()
            yield AwaitJobs([turn])
            yield Prioritize(_SLACK, turn.result())
            before = meter.seconds
            result = yield from job
            self._round_seconds += meter.seconds - before
            return result
        finally:
            self._waiting.pop(turn, None)
            self._running.discard(turn)
            self._start_round()

    def _start_round(self) -> None:
        if self._running or not self._waiting:
            return
        turns = sorted(self._waiting, key=self._waiting.__getitem__)[: self._round_size]
        # However late the partials are, finals may first take as long as the last round did.
        due = max(self._waiting[turns[0]], time.monotonic() + self._round_seconds)
        self._running, self._round_seconds = set(turns), 0.0
        for turn in turns:
            del self._waiting[turn]
            turn.set_result(due)
