"""The thread that runs a model. Each step is schedule, run, postprocess.

Work is submitted as a job: a generator that yields what it waits for. A step either resumes one job, which
then does a short slice of work, or runs one encoder layer or one decoder pass for a batch of jobs.
"""

import ctypes
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from foretell.api.errors import OverloadedError, UnavailableError
from foretell.api.events import Stats
from foretell.api.shutdown import Closeable, close_at_exit
from foretell.decoding.encoding import Encode, EncoderBatch
from foretell.decoding.gauge import Gauge
from foretell.decoding.generation import Generation, Prefill, Request
from foretell.decoding.loop import MIN_CHUNK, DecodeLoop
from foretell.models.cache import KVCache, KVPool
from foretell.models.memory import Trimmer

logger = logging.getLogger(__name__)

MAX_BATCH = 64
_QUIET_SECONDS = 2.0  # so long after the last urgent job, background jobs return to their own thread
_DEADLOCK = "KV memory is full, and no running work will free it"

T = TypeVar("T")


class Decode(NamedTuple):
    """Yielded by a job, which resumes when the generation or prefill has finished."""

    loop: DecodeLoop
    request: Request


class AwaitMemory(NamedTuple):
    """Yielded by a job, which resumes when it is its turn to ask for KV memory."""

    pool: KVPool
    refused: bool = True
    """Whether it has just asked in vain, and so should wait until another job may have freed some."""


class AwaitRows(NamedTuple):
    """Yielded by a job, which resumes when a cache that gets its rows on demand has that many."""

    pool: KVPool
    cache: KVCache
    rows: int


class AwaitJobs(NamedTuple):
    """Yielded by a job, which resumes when these others of its engine are done. Hold no memory meanwhile."""

    futures: Sequence[Future[Any]]


class Prioritize(NamedTuple):
    """Yielded by a job, whose later steps are then due after this slack, or at `due` if that is sooner."""

    slack: float
    due: float


Wait = Encode | Decode | AwaitMemory | AwaitRows | AwaitJobs | Prioritize | None
Job = Generator[Wait, None, T]
"""Work in short slices. Each yield is a point at which others may run and the job may be cancelled."""


def when_free(pool: KVPool, reserve: Callable[[], T]) -> Job[T]:
    """Reserve KV memory for work that is already admitted, and so waits rather than fails."""
    yield AwaitMemory(pool, refused=False)  # or small requests could take every gap while a large one waits
    while True:
        try:
            return reserve()
        except OverloadedError:
            yield AwaitMemory(pool)


def complete(job: Job[T]) -> T:
    """Run a job to its end on this thread, with no engine. It must not wait for other jobs."""
    while True:
        try:
            wait = next(job)
        except StopIteration as stop:
            result: T = stop.value
            return result
        while isinstance(wait, Decode) and not wait.request.finished and not _allocate([wait]):
            wait.loop.step([wait.request])
        if isinstance(wait, Encode):
            batch = EncoderBatch([wait])
            while not wait.finished:
                batch.step()
        elif _allocate([wait]) or (isinstance(wait, AwaitMemory) and wait.refused):
            raise OverloadedError(_DEADLOCK)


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
class Task:
    """A submitted job, and its place in the schedule."""

    job: Job[Any]
    meter: Meter
    slack: float
    deadline: float
    background: bool = False
    soft_deadline: float = math.inf
    """From this time its steps are overdue. Unlike `deadline`, it raises nothing."""
    due: float = 0.0
    last_step: float = 0.0
    future: Future[Any] = field(default_factory=Future)
    submitted: float | None = field(default_factory=time.monotonic)
    """None once it has had a step."""
    awaiting: Wait | TimeoutError = None
    """What the job last yielded, or the error to raise in it because its deadline has passed."""
    done: bool = False
    result: Any = None
    error: Exception | None = None

    @property
    def refused(self) -> bool:
        return isinstance(self.awaiting, AwaitMemory) and self.awaiting.refused

    def can_wait_for_batch(self, now: float) -> bool:
        """Until it is due, a background job starts no encoder while others run, since they may join it."""
        unstarted = isinstance(self.awaiting, Encode) and self.awaiting.batch is None
        return self.background and unstarted and now < self.due

    def reschedule(self) -> None:
        if isinstance(self.awaiting, Prioritize):
            self.slack, self.soft_deadline = self.awaiting
        self.last_step = time.monotonic()
        self.due = min(self.last_step + self.slack, self.soft_deadline, self.deadline)

    def resume(self) -> None:
        """Run the job up to its next yield."""
        began, awaited = time.perf_counter(), self.awaiting
        try:
            self.awaiting = self.job.throw(awaited) if isinstance(awaited, TimeoutError) else next(self.job)
        except StopIteration as stop:
            self.done, self.result = True, stop.value
        except Exception as error:
            self.done, self.error = True, error
        self.meter.seconds += time.perf_counter() - began


class Scheduler:
    """Earliest due first. A task's next step is due `slack` seconds after its last one, or at its deadline.

    Urgent work therefore overtakes patient work within one slice, and patient work is never starved. When the
    step that is due is a forward pass, the other requests on that encoder or decode loop join its batch.
    """

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        """Any thread may append to it. Only the engine's thread does anything else."""
        self._trim = Trimmer()

    def schedule(self) -> list[Task]:
        """The tasks of the next step: one to resume, or a batch for one encoder or one decode loop."""
        tasks, now = sorted(self.tasks, key=lambda task: (task.due, task.last_step)), time.monotonic()
        if cancelled := [task for task in tasks if task.future.cancelled()]:
            for task in cancelled:
                self.finish(task)
            return []
        if late := next((task for task in tasks if task.deadline <= now), None):
            late.deadline, late.slack = math.inf, 0.0
            late.awaiting = TimeoutError("the job's deadline has passed")
            return [late]
        lacking = _allocate([task.awaiting for task in tasks])
        ready = [task for index, task in enumerate(tasks) if index not in lacking]
        first = _first_runnable([task for task in ready if not task.can_wait_for_batch(now)])
        if (first := first or _first_runnable(ready)) is None:
            self.finish(max(tasks, key=lambda task: (task.refused, task.due)), OverloadedError(_DEADLOCK))
            return []
        if isinstance(first.awaiting, Encode):
            return _encoder_batch(first, first.awaiting, ready)
        return _batch(first.awaiting.loop, ready, now) if isinstance(first.awaiting, Decode) else [first]

    def postprocess(self, tasks: list[Task]) -> None:
        """Finish the tasks that the step ended, and give the others their next due time."""
        for task in tasks:
            if task.done:
                self.finish(task, task.error)
                continue
            if not isinstance(task.awaiting, AwaitMemory):  # one that waits keeps its place in the queue
                task.reschedule()
            request = task.awaiting.request if isinstance(task.awaiting, Decode) else task.awaiting
            if isinstance(request, Encode | Generation | Prefill) and request.finished:
                task.awaiting = None
            elif isinstance(task.awaiting, AwaitJobs):  # priority inheritance
                for other in [other for other in list(self.tasks) if other.future in task.awaiting.futures]:
                    other.slack, other.due = min(other.slack, task.slack), min(other.due, task.due)
                    other.soft_deadline = min(other.soft_deadline, task.soft_deadline)

    def wake_memory_waiters(self) -> None:
        """Let the tasks that were refused KV memory ask again, since some may have been freed."""
        for task in list(self.tasks):
            if isinstance(task.awaiting, AwaitMemory):
                task.awaiting = AwaitMemory(task.awaiting.pool, refused=False)

    def finish(self, task: Task, error: Exception | None = None) -> None:
        try:
            task.job.close()
        except Exception:  # the other jobs still need this thread
            logger.exception("A job failed while it was being stopped")
        self.tasks.remove(task)
        self.wake_memory_waiters()
        if task.future.set_running_or_notify_cancel():
            if error is None:
                task.future.set_result(task.result)
            else:
                task.future.set_exception(error)
        self._trim()


class Engine(Closeable):
    def __init__(self) -> None:
        self.gauge = Gauge()
        self._scheduler = Scheduler()
        self._changed = threading.Condition()
        self._closed = False
        self._stopped = threading.Event()
        self._background: ThreadPoolExecutor | None = None
        self._last_urgent = -math.inf
        self._thread = threading.Thread(target=self._serve, name="foretell-engine", daemon=True)
        self._thread.start()
        close_at_exit(self)

    def submit(
        self,
        job: Job[T],
        meter: Meter | None = None,
        slack: float | None = None,
        deadline: float = math.inf,
        background: bool = False,
    ) -> Future[T]:
        """Cancelling the future stops the job at its next yield and runs its `finally` blocks.

        Once `time.monotonic()` passes `deadline`, the job's yield raises `TimeoutError`, which it may catch
        to return what it has. By default a job is ordered by its deadline alone, or else has no slack.
        """
        if slack is None:
            slack = 0.0 if deadline == math.inf else math.inf
        task = Task(job, meter or Meter(), slack, deadline, background)
        task.reschedule()
        with self._changed:
            if self._closed:
                raise UnavailableError("the model has been closed")
            self._scheduler.tasks.append(task)
            self._changed.notify()
        return task.future

    def lower_background(self, niceness: int) -> None:
        """Run `background` jobs on a thread that is so much nicer, so that they yield to other processes.

        It takes a second thread because an unprivileged one can never regain its priority. The two take
        turns. While there are urgent jobs, which may wait for a step of any other, all stay on the first.
        """
        self._background = ThreadPoolExecutor(1, "foretell-background", os.nice, (niceness,))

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

    def _serve(self) -> None:
        try:
            with torch.inference_mode():
                while self._wait_for_work():
                    if self._background is not None and self._only_background():
                        self._background.submit(self._serve_background).result()
                    else:
                        self._step()
                for task in list(self._scheduler.tasks):
                    self._scheduler.finish(task, UnavailableError("the model has been closed"))
        except SystemExit:  # from `abort`
            pass
        finally:
            if self._background is not None:
                self._background.shutdown(wait=False)
            self._stopped.set()

    @torch.inference_mode()
    def _serve_background(self) -> None:
        while self._scheduler.tasks and not self._closed and self._only_background():
            self._step()

    def _only_background(self) -> bool:
        now = time.monotonic()
        if not all(task.background for task in self._scheduler.tasks):
            self._last_urgent = now
        return now - self._last_urgent > _QUIET_SECONDS

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._scheduler.tasks or self._closed)
            return not self._closed

    def _step(self) -> None:
        with self.gauge:
            if tasks := self._scheduler.schedule():
                self._run(tasks)
                self._scheduler.postprocess(tasks)

    def _run(self, tasks: list[Task]) -> None:
        task = tasks[0]
        if isinstance(task.awaiting, Encode):
            _run_encoder({t.awaiting: t for t in tasks if isinstance(t.awaiting, Encode)})
            return
        if isinstance(task.awaiting, Decode):
            batch = {t.awaiting.request: t for t in tasks if isinstance(t.awaiting, Decode)}
            _run_pass(task.awaiting.loop, batch)
            return
        if task.submitted is not None:
            self.gauge.waits.append(time.monotonic() - task.submitted)
            task.submitted = None
        task.resume()
        if not task.refused:  # any other slice may have freed memory
            self._scheduler.wake_memory_waiters()


def _allocate(waits: Sequence[Wait | TimeoutError]) -> set[int]:
    """Give each cache the KV rows for its next pass. Returns the indices of the waits that must go on."""
    needs, indices = dict[KVPool, dict[KVCache, int]](), dict[KVCache, int]()
    for index, wait in enumerate(waits):
        if isinstance(wait, Decode):
            wait = AwaitRows(wait.loop.target.pool, wait.request.state.cache, wait.request.rows_needed)
        if isinstance(wait, AwaitRows):
            needs.setdefault(wait.pool, {})[wait.cache] = min(wait.rows, wait.cache.limit)
            indices[wait.cache] = index
    return {indices[cache] for pool, rows in needs.items() for cache in pool.allocate(rows)}


def _first_runnable(tasks: list[Task]) -> Task | None:
    """KV memory is allocated in order: a task queues behind a refused one, unless nothing else can run."""
    full, queued = list[KVPool](), list[Task]()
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


def _encoder_batch(first: Task, request: Encode, tasks: list[Task]) -> list[Task]:
    """The tasks of the batch that `first` is in, or of a new one. Patient work never joins urgent work."""
    waiting = [(task, task.awaiting) for task in tasks if isinstance(task.awaiting, Encode)]
    if request.batch is not None:
        return [task for task, other in waiting if other.batch is request.batch]
    batch, room = [first], 0 if request.alone else request.encoder.batch_frames - request.frames
    for task, other in waiting:
        free = task is not first and other.encoder is request.encoder and not (other.batch or other.alone)
        if free and task.slack == first.slack and other.frames <= room:
            batch.append(task)
            room -= other.frames
    return batch


def _run_encoder(tasks: dict[Encode, Task]) -> None:
    """One slice. Its time is split by frames. If a shared batch fails, each input starts again alone."""
    requests, began = list(tasks), time.perf_counter()
    batch = requests[0].batch or EncoderBatch(requests)
    try:
        batch.step()
    except Exception as error:
        if shared := len(batch.requests) > 1:
            logger.warning("An encoder's batch failed, and is repeated for each input", exc_info=True)
        for request, task in tasks.items():
            request.batch, request.alone = None, True
            if not shared:
                task.done, task.error = True, error
    frame_seconds = (time.perf_counter() - began) / max(sum(request.frames for request in requests), 1)
    for request, task in tasks.items():
        task.meter.seconds += frame_seconds * request.frames


def _batch(loop: DecodeLoop, tasks: list[Task], now: float) -> list[Task]:
    """The tasks on `loop`. A long prompt costs several plain passes, so it joins only if first or due."""
    batch, prefill_tokens = list[Task](), 0
    for task in tasks:
        if isinstance(task.awaiting, Decode) and task.awaiting.loop is loop and len(batch) < MAX_BATCH:
            if (uncached := task.awaiting.request.num_uncached) > MIN_CHUNK:
                if batch and (task.due > now or prefill_tokens >= loop.prefill_tokens):
                    continue
                prefill_tokens += uncached
            batch.append(task)
    return batch


def _run_pass(loop: DecodeLoop, batch: dict[Request, Task]) -> None:
    """One pass. Its time is split by weight: 1 for a generation, and 1 for each prefilled token."""
    before = {r: r.num_uncached if isinstance(r, Prefill) else len(r.output) for r in batch}
    began = time.perf_counter()
    _step_isolated(loop, batch)
    seconds = time.perf_counter() - began
    weights = {r: max(before[r] - r.num_uncached, 1) if isinstance(r, Prefill) else 1 for r in batch}
    unit_seconds = seconds / sum(weights.values())
    for request, task in batch.items():
        task.meter.seconds += unit_seconds * weights[request]
        if isinstance(request, Generation):
            task.meter.tokens += len(request.output) - before[request]
            task.meter.passes += 1
            task.meter.decode_seconds += unit_seconds


def _step_isolated(loop: DecodeLoop, batch: dict[Request, Task]) -> None:
    """If a shared pass fails, each request repeats it alone, so that only those at fault get an error."""
    lengths = {request: len(request.output) for request in batch if isinstance(request, Generation)}
    try:
        loop.step(list(batch))
    except Exception as error:
        if len(batch) > 1:
            logger.warning("A pass of %d streams failed, and is repeated for each", len(batch), exc_info=True)
        for request, task in batch.items():
            grew = isinstance(request, Generation) and len(request.output) > lengths[request]
            if len(batch) == 1 or (grew and request.num_uncached > 1):  # it failed while committing this one
                task.done, task.error = True, error
            elif not request.finished:
                _step_isolated(loop, {request: task})
