"""The two ways to run a stream: on threads with `grpc`, or on an event loop with `grpc.aio`.

A stream is written once, as coroutines that wait only through a runtime. `ThreadRuntime` blocks where
`AsyncioRuntime` suspends, so on threads a coroutine runs straight to its end and needs no event loop.

The blocking client does not simply run `grpc.aio` on a thread of its own, because a second loop makes gRPC
log errors in the application's loop: https://github.com/grpc/grpc/issues/25364.
"""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

import grpc

T = TypeVar("T")
NextRequest = Callable[[], Coroutine[Any, Any, Any]]
"""Gives a call's next message, or None to half-close it."""

_END = object()


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that waits only through a `ThreadRuntime`, and so never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise RuntimeError("a blocking stream awaited something that needs an event loop")


class ThreadRuntime:
    def __init__(self) -> None:
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Guard a change to the stream's state. Afterwards each `wait_for` tests its predicate again."""
        with self._changed:
            yield
            self._changed.notify_all()

    async def wait_for(self, predicate: Callable[[], object]) -> None:
        with self._changed:
            self._changed.wait_for(predicate)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        _start_thread(run_blocking, coroutine)

    def cancel_tasks(self) -> None:
        """A thread cannot be cancelled. Each ends when it sees that the stream is closed."""

    async def offload(self, function: Callable[..., T], *arguments: object) -> T:
        """Call a function that may block."""
        return function(*arguments)

    async def iterate(self, inputs: Any) -> AsyncGenerator[object, None]:
        for item in inputs:
            yield item

    def start_call(self, method: Any, metadata: object, first: object, next_request: NextRequest) -> Any:
        def requests() -> Iterator[object]:
            yield first
            while (request := run_blocking(next_request())) is not None:
                yield request

        return method(requests(), metadata=metadata)

    async def read(self, call: Any) -> Any:
        """The call's next reply, or None once it has ended in any way."""
        try:
            return next(call, None)
        except grpc.RpcError:
            return None

    async def result(self, value: Any) -> Any:
        """The result of a call's method, such as `code()`, which only `grpc.aio` makes awaitable."""
        return value


class AsyncioRuntime:
    """The methods of `ThreadRuntime`, for one event loop."""

    def __init__(self) -> None:
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        yield  # Tasks switch only at an `await`, so there is nothing to lock.
        self._changed.set()

    async def wait_for(self, predicate: Callable[[], object]) -> None:
        while not predicate():
            self._changed.clear()
            await self._changed.wait()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)

    def cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def offload(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.to_thread(function, *arguments)

    async def iterate(self, inputs: AsyncIterable[object] | Iterable[object]) -> AsyncGenerator[object, None]:
        if isinstance(inputs, AsyncIterable):
            async for item in inputs:
                yield item
        elif isinstance(inputs, Sequence):
            for item in inputs:
                yield item
        else:
            # Any other iterator may block for as long as it likes. It gets its own thread, which unlike an
            # executor's cannot starve other streams or keep the program from exiting.
            futures: SimpleQueue[Future[object] | None] = SimpleQueue()
            _start_thread(_fill_futures, iter(inputs), futures)
            try:
                while True:
                    futures.put(future := Future[object]())
                    if (item := await asyncio.wrap_future(future)) is _END:
                        return
                    yield item
            finally:
                futures.put(None)

    def start_call(self, method: Any, metadata: object, first: object, next_request: NextRequest) -> Any:
        async def send() -> None:
            # A write fails only when the call has ended, and its status then says why.
            with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
                await call.write(first)
                while (request := await next_request()) is not None:
                    await call.write(request)
                await call.done_writing()

        call = keep_status(method(metadata=metadata))
        self.spawn(send())
        return call

    async def read(self, call: Any) -> Any:
        try:
            reply = await call.read()
            return None if reply is grpc.aio.EOF else reply
        except grpc.aio.AioRpcError:
            return None
        except asyncio.CancelledError:
            # gRPC raises this for a cancelled call too. Only the task's own cancellation must go on.
            if (task := asyncio.current_task()) is None or task.cancelling():
                raise
            return None

    async def result(self, value: Any) -> Any:
        return await value


def _start_thread(function: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, name="foretell-client", daemon=True).start()


def _fill_futures(inputs: Iterator[object], futures: "SimpleQueue[Future[object] | None]") -> None:
    while (future := futures.get()) and future.set_running_or_notify_cancel():
        try:
            future.set_result(next(inputs, _END))
        except Exception as error:
            future.set_exception(error)


def keep_status(call: T) -> T:
    """Work around https://github.com/grpc/grpc/issues/36066 for one `grpc.aio` call.

    When a write meets the end of its call, gRPC replaces the server's status with INTERNAL, and drops the
    replies that are still unread. A stream would then lose its last final, and not know to resume.
    The call's writes must come one at a time: no status follows a write that gRPC rejects for overlapping.
    """
    if hasattr(cython_call := vars(call).get("_cython_call"), "set_internal_error"):
        vars(call)["_cython_call"] = _StatusKeepingCall(cython_call)
    return call


class _StatusKeepingCall:
    def __init__(self, cython_call: Any) -> None:
        self._cython_call = cython_call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cython_call, name)

    def set_internal_error(self, _: str) -> None:
        """Do nothing, so that the write waits for the real status."""
