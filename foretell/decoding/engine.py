"""The thread that runs a model: it interleaves every stream's work and batches their decoding."""

import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from foretell.api.errors import OverloadedError, UnavailableError
from foretell.api.events import Stats
from foretell.decoding.generation import Generation
from foretell.decoding.loop import DecodeLoop

MAX_BATCH = 64

T = TypeVar("T")


class Decode(NamedTuple):
    """Yielded by a job, which resumes when the generation has finished."""

    loop: DecodeLoop
    generation: Generation


class AwaitMemory:
    """Yielded by a job, which resumes when another may have freed KV memory."""


Job = Generator[Decode | AwaitMemory | None, None, T]
"""Work in short slices. Each yield is a point at which others may run and the job may be cancelled."""


def when_free(reserve: Callable[[], T]) -> Job[T]:
    """Reserve KV memory for work that is already admitted, and so waits rather than fails."""
    while True:
        try:
            return reserve()
        except OverloadedError:
            yield AwaitMemory()


@dataclass
class Meter:
    """The running cost of some jobs. Only the engine's thread writes to it."""

    tokens: int = 0
    passes: int = 0
    decode_seconds: float = 0.0
    seconds: float = 0.0
    lossy: set[str] = field(default_factory=set)

    def stats(self) -> Stats:
        return Stats(
            tokens=self.tokens,
            passes=self.passes,
            decode_seconds=self.decode_seconds,
            seconds=self.seconds,
            lossy=tuple(sorted(self.lossy)),
        )


@dataclass(eq=False)
class _Task:
    job: Job[Any]
    meter: Meter
    slack: float
    deadline: float
    future: Future[Any] = field(default_factory=Future)
    awaiting: Decode | AwaitMemory | None = None


class Engine:
    """Earliest deadline first. A task's next step is due `slack` seconds after its last one.

    Urgent work therefore overtakes patient work within one slice, and patient work is never starved. When the
    step that is due is a decoder pass, every other generation on that loop rides along.
    """

    def __init__(self) -> None:
        self._tasks: list[_Task] = []
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="foretell-engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job[T], meter: Meter | None = None, slack: float = 0.0) -> Future[T]:
        """Cancelling the future stops the job at its next yield and runs its `finally` blocks."""
        task = _Task(job, meter or Meter(), slack, time.monotonic() + slack)
        with self._changed:
            if self._closed:
                raise UnavailableError("the model has been closed")
            self._tasks.append(task)
            self._changed.notify()
        return task.future

    def close(self) -> None:
        """Fail what is left and stop the thread."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        with torch.inference_mode():
            while self._turn():
                pass
            for task in list(self._tasks):
                self._finish(task, error=UnavailableError("the model has been closed"))

    def _turn(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._tasks or self._closed)
            if self._closed:
                return False
            tasks = sorted(self._tasks, key=lambda task: task.deadline)
        if cancelled := [task for task in tasks if task.future.cancelled()]:
            for task in cancelled:
                self._finish(task)
            return True

        runnable = [task for task in tasks if not isinstance(task.awaiting, AwaitMemory)]
        if not runnable:
            self._finish(
                tasks[-1], error=OverloadedError("KV memory is full, and no running work will free it")
            )
        elif isinstance(due := runnable[0].awaiting, Decode):
            self._decode(due.loop, runnable)
        else:
            self._advance(runnable[0])
        return True

    def _decode(self, loop: DecodeLoop, tasks: list[_Task]) -> None:
        decoding = [
            (t, t.awaiting.generation)
            for t in tasks
            if isinstance(t.awaiting, Decode) and t.awaiting.loop is loop
        ]
        batch = decoding[:MAX_BATCH]
        lengths = [len(generation.output) for _, generation in batch]
        began = time.perf_counter()
        try:
            loop.step([generation for _, generation in batch])
        except Exception as error:
            for task, _ in batch:
                self._finish(task, error=error)
            return
        share, now = (time.perf_counter() - began) / len(batch), time.monotonic()
        for (task, generation), length in zip(batch, lengths, strict=True):
            task.meter.tokens += len(generation.output) - length
            task.meter.passes += 1
            task.meter.decode_seconds += share
            task.meter.seconds += share
            task.deadline = now + task.slack
            if generation.finished:
                task.awaiting = None

    def _advance(self, task: _Task) -> None:
        began = time.perf_counter()
        try:
            try:
                task.awaiting = next(task.job)
            finally:
                task.meter.seconds += time.perf_counter() - began
        except StopIteration as stop:
            self._finish(task, stop.value)
        except Exception as error:
            self._finish(task, error=error)
        else:
            if not isinstance(task.awaiting, AwaitMemory):  # one that waits keeps its place in the queue
                task.deadline = time.monotonic() + task.slack

    def _finish(self, task: _Task, result: object = None, error: Exception | None = None) -> None:
        task.job.close()
        with self._changed:
            self._tasks.remove(task)
            for other in self._tasks:
                if isinstance(other.awaiting, AwaitMemory):
                    other.awaiting = None
        if task.future.set_running_or_notify_cancel():
            if error is None:
                task.future.set_result(result)
            else:
                task.future.set_exception(error)
