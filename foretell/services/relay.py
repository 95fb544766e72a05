"""The front door's end of the tunnel: one public call, relayed as bytes."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import grpc
from grpc import StatusCode

from foretell.api.errors import OverloadedError, UnavailableError
from foretell.api.status import KIND_KEY, Status
from foretell.api.wire import OPEN_KEY
from foretell.services.tunnel import BATCH_BYTES, Replies, Requests

ACCEPT_SECONDS = 5.0
"""How long a call may wait for a replica. Serve alone would wait for ever."""
BATCH_SECONDS = 0.06
"""The least time between two batches of patient messages. Frames longer than this are not held back."""
LINGER_SECONDS = 0.002
"""How long a patient message waits for one right behind it, as a flush follows the last audio."""

_END_SECONDS = 0.5
_MESSAGE_OVERHEAD = 16  # so that a flood of empty messages also fills a batch

Context = grpc.aio.ServicerContext[bytes, bytes]
Upstream = grpc.aio.StreamStreamCall[bytes, bytes]


class Relay:
    def __init__(
        self,
        context: Context,
        upstream: Upstream,
        patient_field: int | None,
        tap: Callable[[bytes], None] | None = None,
    ) -> None:
        self._tap = tap
        self._context = context
        self._upstream = upstream
        # A message starts with the tag of its first field: here, the field's number and "has a length".
        self._patient_tag = bytes([patient_field << 3 | 2]) if patient_field else None
        self._messages: list[bytes] = []
        self._size = 0
        self._last = False
        self._waiting = asyncio.Event()
        self._urgent = asyncio.Event()
        self._room = asyncio.Event()
        self._client_reads = asyncio.Event()

    async def run(self) -> None:
        self._client_reads.set()
        tasks = [asyncio.create_task(self._collect()), asyncio.create_task(self._forward())]
        try:
            status = await self._reply()
        finally:
            for task in tasks:
                task.cancel()
            self._upstream.cancel()
        if status.code is not StatusCode.OK:
            trailers = ((KIND_KEY, status.kind),) if status.kind else ()
            await self._context.abort(status.code, status.details, trailers)

    async def _collect(self) -> None:
        while True:
            data: Any = await self._context.read()
            self._waiting.set()
            if data is grpc.aio.EOF:
                self._last = True
                self._urgent.set()
                return
            self._messages.append(data)
            self._size += len(data) + _MESSAGE_OVERHEAD
            if data[:1] != self._patient_tag or self._size >= BATCH_BYTES:
                self._urgent.set()
            if self._size >= BATCH_BYTES:
                self._room.clear()
                await self._room.wait()

    async def _forward(self) -> None:
        loop = asyncio.get_running_loop()
        due = 0.0
        last = False
        while not last:
            await self._waiting.wait()
            timer = loop.call_later(max(due - loop.time(), LINGER_SECONDS), self._urgent.set)
            await self._urgent.wait()
            timer.cancel()
            # Serve queues replies without limit, so a client that stops reading must stop causing them.
            await self._client_reads.wait()
            batch, last = Requests(self._messages, self._last), self._last
            self._messages, self._size = [], 0
            self._waiting.clear()
            self._urgent.clear()
            self._room.set()
            due = loop.time() + BATCH_SECONDS
            try:
                await self._upstream.write(batch.pack())
            except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
                return  # The call has ended, and `_reply` is about to learn why.

    async def _reply(self) -> Status:
        try:
            async with asyncio.timeout(ACCEPT_SECONDS):
                data: Any = await self._upstream.read()
            while data is not grpc.aio.EOF:
                replies = Replies.unpack(data)
                await self._deliver(replies)
                if replies.status:
                    await self._await_end()
                    return replies.status
                data = await self._upstream.read()
        except TimeoutError:
            return Status.from_error(UnavailableError("the model is not ready; try again later"))
        except grpc.aio.AioRpcError as error:
            # Serve's own details may hold a traceback, so none of them is passed on.
            if error.code() is StatusCode.RESOURCE_EXHAUSTED:
                return Status.from_error(OverloadedError("the server has too many calls; try again later"))
        return Status.from_error(UnavailableError("the model's process stopped or is not ready; try again"))

    async def _await_end(self) -> None:
        """Let the inner call end by itself: Serve logs a traceback if it is cancelled just as it ends."""
        with contextlib.suppress(TimeoutError, grpc.aio.AioRpcError):
            async with asyncio.timeout(_END_SECONDS):
                await self._upstream.read()

    async def _deliver(self, replies: Replies) -> None:
        self._client_reads.clear()
        # A write fails only when the client has gone, and gRPC then cancels this task.
        with contextlib.suppress(grpc.aio.InternalError):
            if replies.opened:
                await self._context.send_initial_metadata(((OPEN_KEY, "1"),))
            for message in replies.messages:
                if self._tap is not None:
                    self._tap(message)
                await self._context.write(message)
        self._client_reads.set()
