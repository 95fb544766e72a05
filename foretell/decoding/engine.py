"""The thread that runs a model. Each step is schedule, run, postprocess.

A step either resumes one job, which then does a short slice of work, or runs one encoder layer or one decoder
pass for a batch of jobs.
"""

import ctypes
import logging
import math
import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

from foretell.api.errors import UnavailableError
from foretell.api.shutdown import Closeable, close_at_exit
from foretell.decoding.encoding import Encode, EncoderBatch
from foretell.decoding.gauge import Gauge
from foretell.decoding.generation import Generation, Prefill, Request
from foretell.decoding.jobs import Decode, Job, Meter
from foretell.decoding.loop import DecodeLoop
from foretell.decoding.scheduler import Scheduler, Task

logger = logging.getLogger(__name__)

_QUIET_SECONDS = 2.0  # so long after the last urgent job, background jobs return to their own thread

T = TypeVar("T")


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
