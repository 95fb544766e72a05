"""The front door's end of the tunnel: one public call, relayed as bytes."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

import grpc
from grpc import StatusCode

from foretell.api.errors import IdleError, OverloadedError, UnavailableError
from foretell.api.status import Status
from foretell.api.wire import OPEN_KEY
from foretell.services.tunnel import BATCH_BYTES, ID_KEY, WINDOW_BYTES, Replies, Requests, weight

ACCEPT_SECONDS = 5.0
"""How long a call may wait for a replica. Serve alone would wait for ever."""
BATCH_SECONDS = 0.06
"""The least time between two batches of patient messages. Frames longer than this are not held back."""
LINGER_SECONDS = 0.002
"""How long a patient message waits for one right behind it, as a flush follows the last audio."""

_END_SECONDS = 0.5
_REFUSALS = (StatusCode.RESOURCE_EXHAUSTED, StatusCode.UNAVAILABLE)

Context = grpc.aio.ServicerContext[bytes, bytes]
Upstream = grpc.aio.StreamStreamCall[bytes, bytes]


class Relay:
    def __init__(
        self,
        context: Context,
        dial: Callable[[], Upstream],
        *,
        attempts: int,
        patient_field: int | None,
        idle_seconds: float,
        request_id: str,
        tap: Callable[[Replies], None],
    ) -> None:
        """A call that a replica refuses goes to another, up to `attempts` in all."""
        self._context, self._dial, self._tap = context, dial, tap
        self._upstream, self._attempts = dial(), attempts
        self._kept: list[bytes] = []
        """What has been forwarded, while there may be another attempt."""
        self._idle_seconds, self._request_id = idle_seconds, request_id
        # A message starts with the tag of its first field: here, the field's number and "has a length".
        self._patient_tag = bytes([patient_field << 3 | 2]) if patient_field else None
        self._messages: list[bytes] = []
        self._size = self._unconsumed = self._delivered = 0
        """Bytes: in `_messages`, not yet taken by the handler, and written but not yet credited."""
        self._last = self._reading = self._writing = False
        self._active = time.monotonic()
        self._waiting, self._urgent, self._room = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._tasks: list[asyncio.Task[Any]] = []
        """The collector, and then the forwarder."""

    async def run(self) -> Status:
        ends = [asyncio.create_task(self._reply()), asyncio.create_task(self._watch())]
        try:
            done, _ = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        finally:
            for task in (*ends, *self._tasks):
                task.cancel()
            self._upstream.cancel()

    async def _watch(self) -> Status:
        """Only time in which it is the client's turn counts."""
        while True:
            left = self._active + self._idle_seconds - time.monotonic()
            if left <= 0 and (self._reading or self._writing):
                verb = "read" if self._writing else "sent"
                return Status.from_error(IdleError(f"the client {verb} nothing for {self._idle_seconds:g} s"))
            await asyncio.sleep(left if left > 0 else self._idle_seconds)

    async def _collect(self) -> None:
        while not self._last:
            while self._size >= BATCH_BYTES or self._unconsumed >= WINDOW_BYTES:
                self._room.clear()
                await self._room.wait()
            self._reading, self._active = True, time.monotonic()
            data: Any = await self._context.read()
            self._reading, self._last = False, data is grpc.aio.EOF
            if not self._last:
                self._messages.append(data)
                self._size += weight(data)
                self._unconsumed += weight(data)
            self._waiting.set()
            if self._last or data[:1] != self._patient_tag or self._size >= BATCH_BYTES:
                self._urgent.set()

    async def _forward(self) -> None:
        loop, due = asyncio.get_running_loop(), 0.0
        while True:
            await self._waiting.wait()
            timer = loop.call_later(max(due - loop.time(), LINGER_SECONDS), self._urgent.set)
            await self._urgent.wait()
            timer.cancel()
            batch = Requests(self._messages, self._last, self._delivered)
            if self._unconsumed > WINDOW_BYTES:
                self._settle()
            self._kept += self._messages if self._attempts > 1 else ()
            self._messages, self._size, self._delivered = [], 0, 0
            self._waiting.clear()
            self._urgent.clear()
            self._room.set()
            due = loop.time() + BATCH_SECONDS
            try:
                await self._upstream.write(batch.pack())
            except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
                return  # The call has ended, and `_reply` is about to learn why.
            del batch

    def _settle(self) -> None:
        """The call stays with this replica."""
        self._attempts, self._kept = 1, []

    async def _reply(self) -> Status:
        while (status := await self._attempt()).code in _REFUSALS and self._attempts > 1:
            if self._tasks[1:]:
                self._tasks.pop().cancel()
            self._upstream.cancel()
            self._upstream, self._attempts = self._dial(), self._attempts - 1
            self._messages, self._size, self._kept = self._kept + self._messages, self._unconsumed, []
            if self._messages or self._last:
                self._waiting.set()
                self._urgent.set()
        return status

    async def _attempt(self) -> Status:
        try:
            async with asyncio.timeout(ACCEPT_SECONDS):
                data: Any = await self._upstream.read()
            while data is not grpc.aio.EOF:
                self._tap(replies := Replies.unpack(data))
                if replies.opened or replies.messages or replies.consumed:
                    self._settle()
                await self._deliver(replies)
                if replies.status:
                    await self._await_end()
                    return replies.status
                # Nothing is read from a call that is refused, so it takes no memory.
                for task in (self._collect, self._forward)[len(self._tasks) :]:
                    self._tasks.append(asyncio.create_task(task()))
                data = await self._upstream.read()
        except TimeoutError:
            self._settle()
            return Status.from_error(UnavailableError("the model is not ready; try again later"))
        except grpc.aio.AioRpcError as error:
            # Serve's own details may hold a traceback, so none of them is passed on.
            if error.code() is StatusCode.RESOURCE_EXHAUSTED:
                return Status.from_error(OverloadedError("the server has too many calls; try again later"))
        self._settle()  # The call itself may be what killed the replica.
        return Status.from_error(UnavailableError("the model's process stopped or is not ready; try again"))

    async def _await_end(self) -> None:
        """Let the inner call end by itself: Serve logs a traceback if it is cancelled just as it ends."""
        with contextlib.suppress(TimeoutError, grpc.aio.AioRpcError):
            async with asyncio.timeout(_END_SECONDS):
                await self._upstream.read()

    async def _deliver(self, replies: Replies) -> None:
        self._unconsumed -= replies.consumed
        self._room.set()
        self._writing, self._active = True, time.monotonic()
        # A write fails only when the client has gone, and gRPC then cancels this task.
        with contextlib.suppress(grpc.aio.InternalError):
            if replies.opened:
                await self._context.send_initial_metadata(((OPEN_KEY, "1"), (ID_KEY, self._request_id)))
            for message in replies.messages:
                await self._context.write(message)
                self._active = time.monotonic()
                self._delivered += weight(message)
                if self._delivered >= WINDOW_BYTES // 2:
                    self._waiting.set()
                    self._urgent.set()
        self._writing = False
