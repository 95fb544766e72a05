"""The skeleton of every stream: its threads, its queue of events, back-pressure and cancellation.

A `StreamWorker` turns inputs into jobs for the model, and puts their results in an `EventQueue`. The caller
reads them through a `Stream`. Closing that cancels the jobs and ends the worker's threads.
"""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from typing import Any, Generic, TypeVar

from foretell.api.shutdown import Closeable, close_at_exit

EventT = TypeVar("EventT")


class EventQueue(Closeable, Generic[EventT]):
    """A stream's events, in order. A running job holds its place in the queue as a future.

    Its lock guards the whole stream's state, so that any wait ends when the stream does.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._queue: deque[Future[Any]] = deque()
        self._partials: dict[int, EventT] = {}
        self._jobs: set[Future[Any]] = set()
        self._changed = threading.Condition()
        self._finished = self._closed = False
        close_at_exit(self)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Guard a change to the stream's state. Afterwards each `wait_for` tests its predicate again."""
        with self._changed:
            yield
            self._changed.notify_all()

    def wait_for(self, predicate: Callable[[], object]) -> None:
        """Raises `CancelledError` if the stream has ended, which unwinds the worker's thread."""
        with self._changed:
            self._changed.wait_for(lambda: self.ended or predicate())
            if self.ended:
                raise CancelledError

    def wait_for_room(self, capacity: int | None = None) -> None:
        """This is the back-pressure: wait until the caller has fewer than `capacity` events to read."""
        self.wait_for(lambda: len(self._queue) < (capacity or self._capacity))

    @property
    def ended(self) -> bool:
        return self._finished or self._closed

    @property
    def idle(self) -> bool:
        """Whether every job in the queue is done."""
        with self._changed:
            return all(future.done() for future in self._queue)

    def put(self, event: EventT) -> None:
        future: Future[EventT] = Future()
        future.set_result(event)
        with self.lock():
            self._queue.append(future)

    def put_future(self, future: Future[Any]) -> None:
        """Queue a job whose result is an event, or None for no event."""
        with self.lock():
            self._queue.append(future)
        self.cancel_on_close(future)

    def set_partial(self, channel: int, event: EventT | None) -> None:
        """Replace or withdraw a channel's unread partial. Partials wait for the queue to be empty."""
        with self.lock():
            if event is None:
                self._partials.pop(channel, None)
            else:
                self._partials[channel] = event

    def cancel_on_close(self, future: Future[Any]) -> None:
        def forget(_: object) -> None:
            with self.lock():
                self._jobs.discard(future)

        with self._changed:
            self._jobs.add(future)
        future.add_done_callback(forget)
        if self._closed:
            future.cancel()

    def finish(self, error: BaseException | None = None) -> None:
        """End the stream. The caller gets what is queued, and then `error`."""
        with self.lock():
            if error is not None and not self.ended:
                self._queue.append(future := Future[None]())
                future.set_exception(error)
            self._finished = True

    def close(self) -> None:
        """End the stream at once, and cancel its jobs."""
        with self.lock():
            self._closed, jobs = True, list(self._jobs)
        for future in jobs:
            future.cancel()

    def get(self) -> EventT | None:
        """Wait for the next event. None is the end of the stream."""
        with self.lock():
            while not self._closed:
                if self._queue and self._queue[0].done():
                    event: EventT | None = self._queue.popleft().result()
                    if event is not None:
                        return event
                    self._changed.notify_all()
                elif not self._queue and self._finished:
                    break
                elif not self._queue and self._partials:
                    return self._partials.pop(next(iter(self._partials)))
                else:
                    self._changed.wait()
        return None


class StreamWorker(ABC, Generic[EventT]):
    """The producing side of a stream. `run` has a thread, and the stream ends when it returns or raises.

    Inputs that must be taken while `run` is busy get a second thread, which passes each to `add_input`.
    An error on that thread ends the input, and reaches the caller after the results of earlier inputs.
    """

    def __init__(self, max_unread_events: int) -> None:
        self.events = EventQueue[EventT](max_unread_events)
        self.input_ended = False
        self.input_error: BaseException | None = None

    @abstractmethod
    def run(self) -> None: ...

    def add_input(self, item: Any) -> None:
        raise NotImplementedError

    def end_input(self) -> None:
        """Called after the last `add_input`, also when an error ended the input."""

    def start(self, inputs: Iterable[object] | None = None) -> EventQueue[EventT]:
        if inputs is not None:
            threading.Thread(target=self._read, args=(inputs,), name="foretell-stream", daemon=True).start()
        threading.Thread(target=self._run, name="foretell-stream", daemon=True).start()
        return self.events

    def _read(self, inputs: Iterable[object]) -> None:
        try:
            try:
                for item in inputs:
                    if self.events.ended:
                        return
                    self.add_input(item)
            finally:
                self.end_input()
        except BaseException as error:
            self.input_error = error
        with self.events.lock():
            self.input_ended = True

    def _run(self) -> None:
        try:
            self.run()
            self.events.finish(self.input_error)
        except BaseException as error:
            self.events.finish(error)


class Stream(Closeable, Iterator[EventT]):
    """Iterate to the end, or close it. `close` is safe from any thread, and cancels the stream's work."""

    def __init__(self, events: EventQueue[EventT]) -> None:
        self._events = events

    def __next__(self) -> EventT:
        try:
            event = self._events.get()
        except BaseException:
            self.close()
            raise
        if event is None:
            raise StopIteration
        return event

    def close(self) -> None:
        self._events.close()

    def __del__(self) -> None:
        """The worker holds no reference to this object, so a caller that drops it closes the stream."""
        self.close()
