"""The bounded queue between a stream's reader and its consumer."""

import threading
from collections import deque
from concurrent.futures import Future
from typing import Any, Generic, Self, TypeVar

from foretell.api.shutdown import close_at_exit

T = TypeVar("T")


class ClosedError(Exception):
    """The consumer has gone."""


class Outbox(Generic[T]):
    """Futures go in as their work starts, and their results come out in the same order. None is skipped.

    Passing news, such as a partial transcript, goes beside the queue: only the newest under each key is kept,
    and it is handed out only when nothing is queued, so it never overtakes a result.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._queue: deque[Future[T | None]] = deque()
        self._news: dict[object, T] = {}
        self._watched: set[Future[Any]] = set()
        self._changed = threading.Condition()
        self._finished = self._closed = False
        close_at_exit(self)

    @property
    def idle(self) -> bool:
        """Whether all queued work is done."""
        with self._changed:
            return all(future.done() for future in self._queue)

    def wait_for_room(self, capacity: int | None = None) -> None:
        """This is the back-pressure: a reader that waits here takes no more input."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._queue) < (capacity or self._capacity) or self._closed)
            if self._closed:
                raise ClosedError

    def drain(self) -> None:
        """Wait until all queued work is done."""
        with self._changed:
            self._changed.wait_for(lambda: self.idle)

    def put(self, item: T) -> None:
        future: Future[T | None] = Future()
        future.set_result(item)
        self.put_future(future)

    def put_future(self, future: Future[T | None]) -> None:
        with self._changed:
            self._queue.append(future)
        self.watch(future)

    def watch(self, future: Future[Any]) -> None:
        """Cancel this work if the stream closes."""
        with self._changed:
            self._watched.add(future)
            closed = self._closed
        if closed:
            future.cancel()
        future.add_done_callback(self._on_done)

    def post(self, key: object, item: T) -> None:
        with self._changed:
            self._news[key] = item
            self._changed.notify_all()

    def retract(self, key: object) -> None:
        with self._changed:
            self._news.pop(key, None)

    def finish(self, error: BaseException | None = None) -> None:
        """No more will come. The consumer gets `error` after everything that is queued."""
        with self._changed:
            if error is not None:
                future: Future[T | None] = Future()
                future.set_exception(error)
                self._queue.append(future)
            self._finished = True
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            watched = list(self._watched)
            self._changed.notify_all()
        for future in watched:  # outside the lock, since their callbacks take others
            future.cancel()

    def take(self) -> T | None:
        """The next result, or None at the end."""
        with self._changed:
            while not self._closed:
                if self._queue and self._queue[0].done():
                    self._changed.notify_all()
                    if (item := self._queue.popleft().result()) is not None:
                        return item
                elif not self._queue and self._finished:
                    break
                elif not self._queue and self._news:
                    return self._news.pop(next(iter(self._news)))
                else:
                    self._changed.wait()
        return None

    def _on_done(self, future: Future[Any]) -> None:
        with self._changed:
            self._watched.discard(future)
            self._changed.notify_all()


class Stream(Generic[T]):
    """Iterate to the end, or close it. `close` is safe from any thread, and cancels the stream's work."""

    def __init__(self, outbox: Outbox[T]) -> None:
        self._outbox = outbox

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            event = self._outbox.take()
        except BaseException:
            self.close()
            raise
        if event is None:
            raise StopIteration
        return event

    def close(self) -> None:
        self._outbox.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()
