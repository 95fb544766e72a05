"""The thread that runs a model: it interleaves every stream's work and batches their decoding."""

import ctypes
import logging
import math
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from foretell.api.errors import OverloadedError, UnavailableError
from foretell.api.events import Stats
from foretell.api.shutdown import close_at_exit
from foretell.decoding.gauge import Gauge
from foretell.decoding.generation import Generation
from foretell.decoding.loop import PREFILL_TOKENS, DecodeLoop
from foretell.models.cache import KVPool
from foretell.models.memory import Trimmer

logger = logging.getLogger(__name__)

MAX_BATCH = 64
_SHORT_PROMPT = 16  # unread tokens that add little to a pass

T = TypeVar("T")


class Decode(NamedTuple):
    """Yielded by a job, which resumes when the generation has finished."""

    loop: DecodeLoop
    generation: Generation


class AwaitMemory(NamedTuple):
    """Yielded by a job, which resumes when it is its turn to ask for KV memory."""

    pool: KVPool
    refused: bool = True
    """Whether it has just asked in vain, and so should wait until another job may have freed some."""


class AwaitJobs(NamedTuple):
    """Yielded by a job, which resumes when these others of its engine are done. Hold no memory meanwhile."""

    futures: Sequence[Future[Any]]


Wait = Decode | AwaitMemory | AwaitJobs | None
Job = Generator[Wait, None, T]
"""Work in short slices. Each yield is a point at which others may run and the job may be cancelled."""


def complete(work: Generator[None, None, T]) -> T:
    """Run work that only pauses, on this thread."""
    while True:
        try:
            next(work)
        except StopIteration as stop:
            result: T = stop.value
            return result


def when_free(pool: KVPool, reserve: Callable[[], T]) -> Job[T]:
    """Reserve KV memory for work that is already admitted, and so waits rather than fails."""
    yield AwaitMemory(pool, refused=False)  # or small requests could take every gap while a large one waits
    while True:
        try:
            return reserve()
        except OverloadedError:
            yield AwaitMemory(pool)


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
    due: float = 0.0
    future: Future[Any] = field(default_factory=Future)
    awaiting: Wait = None
    submitted: float | None = field(default_factory=time.monotonic)
    """None once it has had a step."""

    @property
    def refused(self) -> bool:
        return isinstance(self.awaiting, AwaitMemory) and self.awaiting.refused

    def reschedule(self) -> None:
        self.due = min(time.monotonic() + self.slack, self.deadline)


class Engine:
    """Earliest due first. A task's next step is due `slack` seconds after its last one, or at its deadline.

    Urgent work therefore overtakes patient work within one slice, and patient work is never starved. When the
    step that is due is a decoder pass, the other generations on that loop ride along.
    """

    def __init__(self) -> None:
        self._tasks: list[_Task] = []
        self._changed = threading.Condition()
        self._closed = False
        self._stopped = threading.Event()
        self._trim = Trimmer()
        self.gauge = Gauge()
        self._thread = threading.Thread(target=self._run, name="foretell-engine", daemon=True)
        self._thread.start()
        close_at_exit(self)

    def submit(
        self, job: Job[T], meter: Meter | None = None, slack: float | None = None, deadline: float = math.inf
    ) -> Future[T]:
        """Cancelling the future stops the job at its next yield and runs its `finally` blocks.

        Once `time.monotonic()` passes `deadline`, the job's yield raises `TimeoutError`, which it may catch
        to return what it has. By default a job is ordered by its deadline alone, or else has no slack.
        """
        if slack is None:
            slack = 0.0 if deadline == math.inf else math.inf
        task = _Task(job, meter or Meter(), slack, deadline)
        task.reschedule()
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
        if threading.current_thread() is not self._thread and self._thread.is_alive():
            self._stopped.wait()  # After Ctrl-C inside `join`, Python 3.11 takes a running thread for ended.
            self._thread.join()

    def abort(self) -> None:
        """Close without waiting for the end of a long slice, such as a download. Its job gets no result."""
        ident, stop = ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(SystemExit)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, stop)
        self.close()

    def _run(self) -> None:
        try:
            with torch.inference_mode():
                while self._turn():
                    pass
                for task in list(self._tasks):
                    self._finish(task, error=UnavailableError("the model has been closed"))
        except SystemExit:  # from `abort`
            pass
        finally:
            self._stopped.set()

    def _turn(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._tasks or self._closed)
            if self._closed:
                return False
            tasks = sorted(self._tasks, key=lambda task: task.due)
        with self.gauge:
            self._serve(tasks)
        return True

    def _serve(self, tasks: list[_Task]) -> None:
        now = time.monotonic()
        if cancelled := [task for task in tasks if task.future.cancelled()]:
            for task in cancelled:
                self._finish(task)
        elif late := next((task for task in tasks if task.deadline <= now), None):
            late.deadline, late.slack = math.inf, 0.0
            self._advance(late, TimeoutError("the job's deadline has passed"))
        elif (first := _first_runnable(tasks)) is None:
            error = OverloadedError("KV memory is full, and no running work will free it")
            self._finish(max(tasks, key=lambda task: (task.refused, task.due)), error=error)
        elif isinstance(first.awaiting, Decode):
            self._decode(first.awaiting.loop, _batch(first.awaiting.loop, tasks, now))
        else:
            self._advance(first)

    def _decode(self, loop: DecodeLoop, batch: dict[_Task, Generation]) -> None:
        lengths = [len(generation.output) for generation in batch.values()]
        began = time.perf_counter()
        errors = _step(loop, list(batch.values()))
        share = (time.perf_counter() - began) / len(batch)
        for (task, generation), length in zip(batch.items(), lengths, strict=True):
            task.meter.tokens += len(generation.output) - length
            task.meter.passes += 1
            task.meter.decode_seconds += share
            task.meter.seconds += share
            task.reschedule()
            if generation in errors:
                self._finish(task, error=errors[generation])
            elif generation.finished:
                task.awaiting = None

    def _advance(self, task: _Task, interruption: Exception | None = None) -> None:
        began, was_waiting = time.perf_counter(), isinstance(task.awaiting, AwaitMemory)
        if task.submitted is not None:
            self.gauge.waits.append(time.monotonic() - task.submitted)
            task.submitted = None
        try:
            try:
                task.awaiting = next(task.job) if interruption is None else task.job.throw(interruption)
            finally:
                task.meter.seconds += time.perf_counter() - began
        except StopIteration as stop:
            self._finish(task, stop.value)
        except Exception as error:
            self._finish(task, error=error)
        else:
            if not isinstance(task.awaiting, AwaitMemory):  # one that waits keeps its place in the queue
                task.reschedule()
            if not (was_waiting and task.refused):  # any other slice may have freed memory
                self._wake()

    def _wake(self) -> None:
        with self._changed:
            for task in self._tasks:
                if isinstance(task.awaiting, AwaitMemory):
                    task.awaiting = AwaitMemory(task.awaiting.pool, refused=False)

    def _finish(self, task: _Task, result: object = None, error: Exception | None = None) -> None:
        try:
            task.job.close()
        except Exception:  # the other jobs still need this thread
            logger.exception("A job failed while it was being stopped")
        with self._changed:
            self._tasks.remove(task)
        self._wake()
        if task.future.set_running_or_notify_cancel():
            if error is None:
                task.future.set_result(result)
            else:
                task.future.set_exception(error)
        self._trim()


def _first_runnable(tasks: list[_Task]) -> _Task | None:
    """Nobody asks a pool for memory behind a task that it refused, unless there is nothing else to run."""
    full, queued = list[KVPool](), list[_Task]()
    for task in tasks:
        match task.awaiting:
            case AwaitMemory(pool, refused=True):
                full.append(pool)
            case AwaitMemory(pool) if pool in full:
                queued.append(task)
            case AwaitJobs(futures) if not all(future.done() for future in futures):
                pass
            case _:
                return task
    return next(iter(queued), None)


def _batch(loop: DecodeLoop, tasks: list[_Task], now: float) -> dict[_Task, Generation]:
    """A slice of a long prompt costs several plain passes, so it joins only if it is first or due."""
    batch: dict[_Task, Generation] = {}
    prompts = 0
    for task in tasks:
        if isinstance(task.awaiting, Decode) and task.awaiting.loop is loop and len(batch) < MAX_BATCH:
            generation = task.awaiting.generation
            if len(generation.prompt) - generation.state.cache.length > _SHORT_PROMPT:
                if batch and (task.due > now or prompts >= PREFILL_TOKENS // _SHORT_PROMPT):
                    continue
                prompts += 1
            batch[task] = generation
    return batch


def _step(loop: DecodeLoop, generations: list[Generation]) -> dict[Generation, Exception]:
    """One pass. If it fails, each generation has one alone, so that only those at fault get an error."""
    lengths = [len(generation.output) for generation in generations]
    try:
        loop.step(generations)
    except Exception as error:
        if len(generations) == 1:
            return {generations[0]: error}
        logger.warning(
            "A pass of %d streams failed, and is repeated for each", len(generations), exc_info=True
        )
        errors: dict[Generation, Exception] = {}
        for g, length in zip(generations, lengths, strict=True):
            if len(g.output) > length and g.state.cache.length < len(g.tokens) - 1:
                errors[g] = error  # it was raised while this one's tokens were being committed
            elif not g.finished:
                errors |= _step(loop, [g])
        return errors
    return {}
