"""A client's stream: inputs go out, events come back, and a new call replaces one that breaks."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from functools import partial
from operator import methodcaller
from typing import Any, Generic, Self

import grpc

from foretell.api.errors import ForetellError
from foretell.api.events import Done
from foretell.api.shutdown import Closeable, close_at_exit
from foretell.api.status import Status
from foretell.api.wire import OPEN_KEY
from foretell.client.connection import Connection, RetryPolicy
from foretell.client.protocols import MAX_UNREAD_EVENTS, EventT, StreamProtocol
from foretell.client.runtime import AsyncioRuntime, ThreadRuntime, run_blocking


class _Stream(Closeable, Generic[EventT]):
    """Three tasks share the protocol's state: one reads inputs, one sends requests, one receives replies.

    The caller only takes finished events, so sending and resuming never wait for it to read.
    """

    def __init__(
        self,
        runtime: ThreadRuntime | AsyncioRuntime,
        connection: Connection,
        protocol: StreamProtocol[EventT],
    ) -> None:
        self._runtime, self._connection, self._protocol = runtime, connection, protocol
        self._retry = RetryPolicy(connection.resume_seconds if protocol.resumable else 0)
        self._call: Any = None
        self._attempt = 0  # Numbers the calls, so that the sender of a broken one stops.
        self.closed = self._finished = False
        self._error: BaseException | None = None  # Raised after the last event.

    async def open(self, inputs: Any) -> None:
        """Wait until the server admits the stream. Only then are `inputs` read."""
        if self._call is not None or self.closed:
            return
        try:
            if await self._start_call():
                self._runtime.spawn(self._receive_replies())
                if not self._protocol.input_ended:
                    self._runtime.spawn(self._read_inputs(inputs))
            elif not self.closed:
                raise await self._call_error()
        except BaseException:
            self.close()
            raise

    async def next_event(self) -> EventT | None:
        """None at the end of the stream."""
        events = self._protocol.events
        with self._runtime.lock():
            await self._runtime.wait_for(lambda: events or self._finished)
            if self.closed:
                return None
            if events:
                return events.popleft()
        self.close()
        if self._error is not None:
            raise self._error
        return None

    def close(self) -> None:
        with self._runtime.lock():
            self.closed = self._finished = True
            if self._call is not None:
                self._call.cancel()
        self._runtime.cancel_tasks()

    async def _start_call(self) -> bool:
        """Start a call, and return whether the server admitted it."""
        protocol, runtime = self._protocol, self._runtime
        first = await self._encode(protocol.first_request)
        method = self._connection.channel.stream_stream(
            protocol.method, methodcaller("SerializeToString"), protocol.reply_type.FromString
        )
        metadata = (*self._connection.metadata, *protocol.metadata)
        with runtime.lock():
            if self.closed:
                return False
            self._attempt += 1
            self._call = runtime.start_call(
                method, metadata, first, partial(self._next_request, self._attempt)
            )
        return any(key == OPEN_KEY for key, _ in await runtime.result(self._call.initial_metadata()) or ())

    async def _read_inputs(self, inputs: Any) -> None:
        protocol, runtime = self._protocol, self._runtime
        try:
            async with contextlib.aclosing(runtime.iterate(inputs)) as items:
                async for item in items:
                    for piece in await self._encode(protocol.split, item):
                        with runtime.lock():
                            protocol.enqueue(piece)
                        await runtime.wait_for(lambda: self._finished or not protocol.full)
                    if self._finished:
                        return
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:
            self._fail(error)
        with runtime.lock():
            protocol.input_ended = True

    async def _next_request(self, attempt: int) -> object:
        """The next message for the call with this number, or None when it gets no more."""
        protocol = self._protocol

        def call_ended() -> bool:
            return self._finished or attempt != self._attempt

        with self._runtime.lock():
            await self._runtime.wait_for(lambda: call_ended() or protocol.can_send)
            if call_ended() or not protocol.has_request:
                return None
            piece = protocol.dequeue()
        try:
            return await self._encode(protocol.encode, piece)
        except Exception as error:  # gRPC would log it, and report only that the call was cancelled.
            self._fail(error)
            return None

    async def _receive_replies(self) -> None:
        protocol, runtime = self._protocol, self._runtime
        try:
            while not self.closed:
                if (reply := await runtime.read(self._call)) is not None:
                    with runtime.lock():
                        await runtime.wait_for(
                            lambda: self.closed or len(protocol.events) < MAX_UNREAD_EVENTS
                        )
                        event = protocol.receive(reply)
                        if event is not None and not (isinstance(event, Done) and self._error):
                            protocol.events.append(event)
                elif await runtime.result(self._call.code()) is grpc.StatusCode.OK:
                    break
                elif not await self._resume():
                    raise await self._call_error()
        except Exception as error:
            self._fail(error)
            self._call.cancel()
        with runtime.lock():
            protocol.events += protocol.withheld
            self._finished = True

    async def _resume(self) -> bool:
        """Retry until a new call takes the place of the one that ended. Return whether one did."""
        protocol, runtime = self._protocol, self._runtime
        retry = self._retry.after_disconnect(await runtime.result(self._call.code()), protocol.progress)
        while retry and not self.closed and isinstance(self._error, protocol.deferred_errors | None):
            cause = str(await self._call_error())
            with runtime.lock():
                protocol.on_disconnect(cause)
            await runtime.sleep(self._retry.next_backoff())
            try:
                if await self._start_call():
                    with runtime.lock():
                        protocol.on_reconnect()
                    return True
            except (ValueError, grpc.aio.UsageError):  # The client has been closed.
                break
            retry = self._retry.after_refusal(await runtime.result(self._call.code()))
        return False

    def _fail(self, error: BaseException) -> None:
        """Keep the first error for the caller. Unless it can wait for earlier results, cancel the call."""
        if not self._finished:
            self._error = self._error or error
        if not isinstance(error, self._protocol.deferred_errors):
            self._call.cancel()

    async def _call_error(self) -> ForetellError:
        call, result = self._call, self._runtime.result
        status = Status.of(
            *[await result(part()) for part in (call.code, call.details, call.trailing_metadata)]
        )
        return self._protocol.annotate_error(status.to_error(self._connection.address))

    async def _encode(self, function: Callable[..., Any], *arguments: object) -> Any:
        if self._protocol.encodes_images:
            return await self._runtime.offload(function, *arguments)
        return function(*arguments)


class RemoteStream(Closeable, Iterator[EventT]):
    """A stream's events. Close it, or use `with`, if you may stop before the end."""

    def __init__(
        self, connection: Connection, protocol: StreamProtocol[EventT], inputs: Iterable[object] = ()
    ) -> None:
        self._stream = _Stream(ThreadRuntime(), connection, protocol)
        close_at_exit(self._stream)
        run_blocking(self._stream.open(iter(inputs)))

    def __next__(self) -> EventT:
        if (event := run_blocking(self._stream.next_event())) is None:
            raise StopIteration
        return event

    def close(self) -> None:
        """Cancel the stream. Any thread may call this, more than once."""
        self._stream.close()

    def __del__(self) -> None:
        self.close()


class AsyncRemoteStream(AsyncIterator[EventT]):
    """A stream's events. Close it, or use `async with`, if you may stop before the end."""

    def __init__(self, connection: Connection, protocol: StreamProtocol[EventT], inputs: object = ()) -> None:
        self._stream, self._inputs = _Stream(AsyncioRuntime(), connection, protocol), inputs
        self._loop: asyncio.AbstractEventLoop | None = None

    async def __anext__(self) -> EventT:
        await self.__aenter__()
        try:
            event = await self._stream.next_event()
        except asyncio.CancelledError:
            self._stream.close()
            raise
        if event is None:
            raise StopAsyncIteration
        return event

    async def close(self) -> None:
        """Cancel the stream. Any task may call this, more than once."""
        self._stream.close()

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        await self._stream.open(self._inputs)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __del__(self) -> None:
        if self._loop is not None and not (self._stream.closed or self._loop.is_closed()):
            self._loop.call_soon_threadsafe(self._stream.close)
