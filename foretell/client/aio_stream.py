"""Runs an exchange on an event loop."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import Any, Self

import grpc

from foretell.api.errors import ForetellError
from foretell.api.events import Done
from foretell.client.aio_call import keep_status
from foretell.client.channel import Link, Patience, is_open, to_error
from foretell.client.exchange import EagerExchange, EventT, Exchange

Inputs = AsyncIterable[object] | Iterable[object]


class AsyncRemoteStream(AsyncIterator[EventT]):
    """A stream's events. Close it, or use `async with`, if you may stop before the end."""

    def __init__(self, link: Link, exchange: Exchange[EventT], inputs: Inputs = ()) -> None:
        self._link, self._exchange = link, exchange
        self._patience = Patience(link.resume_seconds if exchange.resumable else 0)
        self._inputs = inputs
        self._filled = asyncio.Event()
        self._drained = asyncio.Event()
        self._closed = self._lost = False
        self._failure: Exception | None = None
        self._call: Any = None
        self._sender: asyncio.Task[None] | None = None
        self._tasks: list[asyncio.Task[None]] = []

    async def __anext__(self) -> EventT:
        try:
            await self._open()
            if (event := await self._next_event()) is not None:
                return event
            if self._failure and not self._closed:
                raise self._failure
            raise StopAsyncIteration
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        """Cancel the stream. Any task may call this, more than once."""
        self._closed = True
        if self._call is not None:
            self._call.cancel()
        for task in filter(None, (self._sender, *self._tasks)):
            task.cancel()

    async def __aenter__(self) -> Self:
        try:
            await self._open()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _open(self) -> None:
        if self._call is not None or self._closed:
            return
        if await self._connect():
            self._begin()
        elif not self._closed:
            raise await self._error()

    async def _connect(self) -> bool:
        opening = await self._run(self._exchange.opening)
        if self._closed:
            return False
        self._call = keep_status(self._exchange.start(self._link))
        self._sender = asyncio.create_task(self._send(opening))
        return is_open(await self._call.initial_metadata())

    async def _resume(self) -> bool:
        """Whether another call has taken the place of the one that ended."""
        exchange, patience = self._exchange, self._patience
        again = patience.broke(await self._call.code(), exchange.progress)
        while again and not self._closed and isinstance(self._failure, exchange.deferred | None):
            assert self._sender is not None
            self._sender.cancel()
            exchange.stranded = True
            exchange.rewind(str(await self._error()))
            self._stir()
            await asyncio.sleep(patience.delay())
            try:
                if await self._connect():
                    exchange.resume()
                    self._stir()
                    return True
            except grpc.aio.UsageError:  # the client has been closed
                break
            again = patience.refused(await self._call.code())
        return False

    def _stir(self) -> None:
        self._filled.set()
        self._drained.set()

    def _begin(self) -> None:
        """The server has admitted the call."""
        self._tasks.append(asyncio.create_task(self._pull()))

    async def _next_event(self) -> EventT | None:
        while not self._closed and (reply := await self._read()) is not None:
            event = self._exchange.receive(reply)
            self._filled.set()
            if event is not None and not (isinstance(event, Done) and self._failure):
                return event
        return None if self._closed else self._exchange.leftover()

    async def _run(self, work: Callable[..., Any], *arguments: object) -> Any:
        return await asyncio.to_thread(work, *arguments) if self._exchange.slow else work(*arguments)

    async def _read(self) -> Any:
        while not self._lost:
            try:
                message = await self._call.read()
                return None if message is grpc.aio.EOF else message
            except grpc.aio.AioRpcError:
                pass
            except asyncio.CancelledError:
                # gRPC raises this for a cancelled call too. Only the task's own cancellation must go on.
                task = asyncio.current_task()
                if task is None or task.cancelling():
                    raise
            self._lost = self._closed or not await self._resume()
        if not self._closed:
            self._failure = self._failure or await self._error()
        return None

    async def _error(self) -> ForetellError:
        call, address = self._call, self._link.address
        return self._exchange.explain(
            to_error(await call.code(), await call.details(), await call.trailing_metadata(), address)
        )

    def _fail(self, error: Exception) -> None:
        if self._exchange.resumable or not self._call.done():
            self._failure = self._failure or error
        if not isinstance(error, self._exchange.deferred):
            self._call.cancel()

    async def _pull(self) -> None:
        exchange = self._exchange
        try:
            async with contextlib.aclosing(_iterate(self._inputs)) as inputs:
                async for item in inputs:
                    for piece in await self._run(exchange.pieces, item):
                        exchange.put(piece)
                        self._filled.set()
                        while exchange.full:
                            self._drained.clear()
                            await self._drained.wait()
        except Exception as error:
            self._fail(error)
        exchange.input_ended = True
        self._filled.set()

    async def _send(self, opening: object) -> None:
        exchange = self._exchange
        # A write fails only when the call has ended, and the reader reports why.
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await self._call.write(opening)
            while exchange.stranded or exchange.ready or not exchange.input_ended:
                if not exchange.sendable:
                    self._filled.clear()
                    await self._filled.wait()
                    continue
                taken = exchange.take()
                self._drained.set()
                try:
                    request = await self._run(exchange.encode, taken)
                except Exception as error:
                    self._fail(error)
                    break
                await self._call.write(request)
            await self._call.done_writing()


class AsyncEagerStream(AsyncRemoteStream[EventT]):
    """Receives in a task of its own, so that sending never waits for the caller to read."""

    def __init__(self, link: Link, exchange: EagerExchange[EventT], inputs: Inputs) -> None:
        super().__init__(link, exchange, inputs)
        self._unread = exchange.unread
        self._received = False

    async def close(self) -> None:
        await super().close()
        self._filled.set()

    def _begin(self) -> None:
        super()._begin()
        self._tasks.append(asyncio.create_task(self._receive()))

    async def _receive(self) -> None:
        try:
            await super()._next_event()
        except Exception as error:
            self._failure = self._failure or error
            self._call.cancel()
        self._received = True
        self._filled.set()

    async def _next_event(self) -> EventT | None:
        while not (self._unread or self._received or self._closed):
            self._filled.clear()
            await self._filled.wait()
        if self._closed or not self._unread:
            return None
        self._drained.set()
        return self._unread.popleft()


async def _iterate(inputs: Inputs) -> AsyncGenerator[object, None]:
    if isinstance(inputs, AsyncIterable):
        async for item in inputs:
            yield item
    elif isinstance(inputs, Sequence):
        for item in inputs:
            yield item
    else:
        # Any other iterator may block for as long as it likes. It gets its own thread, which unlike an
        # executor's cannot starve other streams or keep the program from exiting.
        wanted: SimpleQueue[Future[Any] | None] = SimpleQueue()
        Thread(target=_fetch, args=(iter(inputs), wanted), name="foretell-inputs", daemon=True).start()
        try:
            while True:
                future: Future[Any] = Future()
                wanted.put(future)
                if (item := await asyncio.wrap_future(future)) is _END:
                    return
                yield item
        finally:
            wanted.put(None)


_END = object()


def _fetch(inputs: Any, wanted: "SimpleQueue[Future[Any] | None]") -> None:
    while (future := wanted.get()) and future.set_running_or_notify_cancel():
        try:
            future.set_result(next(inputs, _END))
        except Exception as error:
            future.set_exception(error)
