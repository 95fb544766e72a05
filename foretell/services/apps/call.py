"""One public call in a replica: its messages each way, between the event loop and a handler's threads."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Protocol, TypeVar

from google.protobuf.message import Message

from foretell.api.errors import ForetellError, InputError, OverloadedError, UnavailableError
from foretell.api.status import Status
from foretell.services.apps.parsing import parse
from foretell.services.apps.reports import Reporter
from foretell.services.tunnel import MAX_BATCH_BYTES, WINDOW_BYTES, Replies, Requests, weight

_Request = TypeVar("_Request", bound=Message)
_Event = TypeVar("_Event", covariant=True)


class Stream(Protocol[_Event]):
    """A pipeline's events. Any thread may close it."""

    def __iter__(self) -> Iterator[_Event]: ...

    def close(self) -> None: ...


class Call:
    """The methods that are not `async` may block, and are for the handler, except `end_input` and `close`."""

    def __init__(self, cache_salt: str = "") -> None:
        self.cache_salt = cache_salt
        """From the caller's API key. Any cache that outlives the call must be keyed by it."""
        self._loop = asyncio.get_running_loop()
        self._changed = threading.Condition()
        self._wake, self._starved = asyncio.Event(), asyncio.Event()
        self._inbox: deque[bytes] = deque()
        self._replies, self._reporter = Replies(), Reporter()
        self._opened = self._closed = self._last = False
        self._ending: ForetellError | None = None
        self._on_close: list[Callable[[], object]] = []
        self._unread = self._consumed = self._undelivered = 0
        """Bytes: in the inbox, taken from it since the front door was last told, and sent."""

    def requests(self, message_type: type[_Request]) -> Iterator[_Request]:
        while (data := self._next()) is not None:
            self._reporter.heard()
            yield parse(message_type, data)

    def request(self, message_type: type[_Request]) -> _Request:
        """The only message of a call whose input is not a stream."""
        request = next(self.requests(message_type), None)
        if request is None:
            raise InputError("the call has no request")
        return request

    def configured(
        self, message_type: type[_Request], field: str = "config"
    ) -> tuple[_Request, Iterator[_Request]]:
        """A stream's first message, which holds its config, and the rest."""
        requests = self.requests(message_type)
        first = next(requests, None)
        if first is None or not first.HasField(field):
            raise InputError(f"the first message of a stream must be its {field}")
        return first, requests

    def relay(self, events: Stream[_Event], encode: Callable[[_Event], Message | None]) -> None:
        """Open the call and send `events`. Their work is cancelled if the client goes away."""
        with contextlib.closing(events):
            self.on_close(events.close)
            self.open()
            for event in events:
                if (message := encode(event)) is not None:
                    self.send(message, event)

    def open(self) -> None:
        """Tell the client that its request is good, before there is anything to send. Once is enough."""
        with self._changed:
            if not self._opened:
                self._opened = self._replies.opened = True
        self._loop.call_soon_threadsafe(self._wake.set)

    def send(self, message: Message, event: object = None) -> None:
        """It waits while the client is a window behind. `event` is what it holds, for the metrics."""
        data = message.SerializeToString()
        with self._changed:
            self._replies.reports += self._reporter.of(event)
            while self._undelivered >= WINDOW_BYTES and not self._closed:
                self._loop.call_soon_threadsafe(self._starved.set)
                self._changed.wait()
            if self._closed:
                raise _gone()
            self._replies.messages.append(data)
            self._undelivered += weight(data)
        self._loop.call_soon_threadsafe(self._wake.set)

    def on_close(self, stop: Callable[[], object]) -> None:
        """Have `stop` called, on another thread, when the call ends or the client goes away."""
        with self._changed:
            if not self._closed:
                self._on_close.append(stop)
                return
        stop()

    def finish(self, status: Status) -> None:
        with self._changed:
            self._replies.status = status
        self._loop.call_soon_threadsafe(self._wake.set)

    def end_input(self, error: ForetellError) -> None:
        """The handler gets `error` in place of its next request."""
        with self._changed:
            self._ending = self._ending or error
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            stops, self._on_close = self._on_close, []
        self.end_input(_gone())
        for stop in stops:
            self._loop.run_in_executor(None, stop)

    async def pump(self, batches: AsyncIterator[bytes]) -> None:
        """After the last request only credit can come, and each read costs a trip to the proxy."""
        try:
            async for data in batches:
                batch = Requests.unpack(data)
                with self._changed:
                    self._inbox += batch.messages
                    self._unread += sum(map(weight, batch.messages))
                    self._undelivered -= batch.delivered
                    self._last |= batch.last
                    self._starved.clear()
                    self._changed.notify_all()
                if self._unread > WINDOW_BYTES + MAX_BATCH_BYTES:  # not from the front door, then
                    self.end_input(OverloadedError("the call sent more than it had credit for"))
                    return
                if self._last:
                    await self._starved.wait()
        finally:
            self.close()

    async def take(self) -> Replies:
        await self._wake.wait()
        self._wake.clear()
        with self._changed:
            replies, self._replies = self._replies, Replies()
        return replies

    def _next(self) -> bytes | None:
        with self._changed:
            self._changed.wait_for(lambda: self._inbox or self._last or self._ending)
            if self._ending:
                raise self._ending
            if not self._inbox:
                return None
            size = weight(data := self._inbox.popleft())
            self._unread -= size
            self._consumed += size
            if self._consumed >= WINDOW_BYTES // 2 and not self._last:
                self._replies.consumed += self._consumed
                self._consumed = 0
                self._loop.call_soon_threadsafe(self._wake.set)
            return data


def _gone() -> UnavailableError:
    return UnavailableError("the call was cancelled")
