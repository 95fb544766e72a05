"""Which job runs next, and which others share its batch."""

import logging
import math
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from foretell.api.errors import OverloadedError
from foretell.decoding.encoding import Encode
from foretell.decoding.generation import Generation, Prefill
from foretell.decoding.jobs import (
    DEADLOCK,
    AwaitJobs,
    AwaitMemory,
    Decode,
    Job,
    Meter,
    Prioritize,
    Wait,
    allocate,
)
from foretell.decoding.loop import MIN_CHUNK, DecodeLoop
from foretell.kernels.batch import MAX_BATCH
from foretell.models.cache import KVPool
from foretell.models.memory import Trimmer

logger = logging.getLogger(__name__)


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
        lacking = allocate([task.awaiting for task in tasks])
        ready = [task for index, task in enumerate(tasks) if index not in lacking]
        first = _first_runnable([task for task in ready if not task.can_wait_for_batch(now)])
        if (first := first or _first_runnable(ready)) is None:
            self.finish(max(tasks, key=lambda task: (task.refused, task.due)), OverloadedError(DEADLOCK))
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
