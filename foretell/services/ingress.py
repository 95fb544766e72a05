"""The replica's end of the tunnel: admission, and a thread for each call so that handlers may block."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from typing import Any, Protocol, TypeVar

from google.protobuf.message import DecodeError, Message
from grpc import StatusCode

from foretell.api.errors import ForetellError, InputError, OverloadedError, UnavailableError
from foretell.api.status import Status
from foretell.services.tunnel import METHOD_KEY, PROBE, About, Replies, Requests

logger = logging.getLogger(__name__)

_OK = Status(StatusCode.OK, "")
_MAX_QUEUED_REPLIES = 64

_Request = TypeVar("_Request", bound=Message)
_Event = TypeVar("_Event", covariant=True)


class Stream(Protocol[_Event]):
    """A pipeline's events. Any thread may close it."""

    def __iter__(self) -> Iterator[_Event]: ...

    def close(self) -> None: ...


class Call:
    """One public call, as its handler sees it. The methods may block, and never run on the event loop."""

    def __init__(self, batches: AsyncIterator[bytes]) -> None:
        self._batches = batches
        self._loop = asyncio.get_running_loop()
        self._changed = threading.Condition()
        self._wake = asyncio.Event()
        self._replies = Replies()
        self._opened = self._closed = False
        self._on_close: list[Callable[[], object]] = []
        self._cancel_read: Callable[[], object] = lambda: None

    def requests(self, message_type: type[_Request]) -> Iterator[_Request]:
        """The client's messages, fetched on demand so that back-pressure reaches the client."""
        while True:
            batch = self._read()
            for data in batch.messages:
                try:
                    yield message_type.FromString(data)
                except DecodeError:
                    raise InputError(f"a message is not a valid {message_type.__name__}") from None
            if batch.last:
                return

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
                    self.send(message)

    def open(self) -> None:
        """Tell the client that its request is good, before there is anything to send. Once is enough."""
        with self._changed:
            if not self._opened:
                self._opened = self._replies.opened = True
        self._loop.call_soon_threadsafe(self._wake.set)

    def send(self, message: Message) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or len(self._replies.messages) < _MAX_QUEUED_REPLIES)
            if self._closed:
                raise _gone()
            self._replies.messages.append(message.SerializeToString())
        self._loop.call_soon_threadsafe(self._wake.set)

    def on_close(self, stop: Callable[[], object]) -> None:
        """Have `stop` called, on another thread, when the call ends or the client goes away."""
        with self._changed:
            if not self._closed:
                self._on_close.append(stop)
                return
        stop()

    def _read(self) -> Requests:
        async def read() -> bytes | None:
            return await anext(self._batches, None)

        with self._changed:
            if self._closed:
                raise _gone()
            future = asyncio.run_coroutine_threadsafe(read(), self._loop)
            self._cancel_read = future.cancel
        try:
            data = future.result()
        except CancelledError:
            data = None
        if data is None:
            raise _gone()
        return Requests.unpack(data)

    def _finish(self, status: Status) -> None:
        with self._changed:
            self._replies.status = status
        self._loop.call_soon_threadsafe(self._wake.set)

    async def _take(self) -> Replies:
        await self._wake.wait()
        self._wake.clear()
        with self._changed:
            replies, self._replies = self._replies, Replies()
            self._changed.notify_all()
        return replies

    def _close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._cancel_read()
        for stop in self._on_close:
            self._loop.run_in_executor(None, stop)


Handler = Callable[[Call], None]


class Ingress:
    """Base of every application's ingress deployment."""

    def __init__(self, handlers: Mapping[str, Handler], max_calls: int, about: About) -> None:
        """`handlers` are keyed by method path, such as `/foretell.v1.SpeechService/Transcribe`."""
        self._about = about
        self._handlers = handlers
        self._max_calls = max_calls
        self._slots = threading.BoundedSemaphore(max_calls)

    async def Carry(self, batches: AsyncIterator[bytes], grpc_context: Any) -> AsyncIterator[Replies]:
        """Serve finds this method, and passes `grpc_context`, by name."""
        method = dict(grpc_context.invocation_metadata()).get(METHOD_KEY, "")
        if method == PROBE:
            yield Replies([self._about.pack()], status=_OK)
        elif method not in self._handlers:
            yield Replies(status=Status(StatusCode.UNIMPLEMENTED, "the service has no such method"))
        elif not self._slots.acquire(blocking=False):
            error = OverloadedError(f"the server is at its limit of {self._max_calls} calls; try again later")
            yield Replies(status=Status.from_error(error))
        else:
            call = Call(batches)
            threading.Thread(target=self._run, args=(method, call), name="call", daemon=True).start()
            try:
                replies = Replies()
                yield replies
                while replies.status is None:
                    replies = await call._take()
                    if replies != Replies():
                        yield replies
            finally:
                call._close()

    def _run(self, method: str, call: Call) -> None:
        status = _OK
        try:
            self._handlers[method](call)
        except Exception as error:
            if not isinstance(error, ForetellError):
                logger.exception("%s failed", method)
            status = Status.from_error(error)
        finally:
            # A slot is free only once its work has stopped, however early its client left.
            self._slots.release()
        call._finish(status)


def deployment_options(max_calls: int) -> dict[str, Any]:
    """Serve's options for an `Ingress`.

    Serve queues, silently, whatever exceeds `max_ongoing_requests`. The headroom lets the excess reach
    the replica, which refuses it at once.
    """
    return {
        "max_ongoing_requests": max_calls + 256,
        "max_queued_requests": 256,
        "max_constructor_retry_count": 1,
    }


def _gone() -> UnavailableError:
    return UnavailableError("the call was cancelled")
