"""One call on its way through the front door. Its messages are forwarded as bytes."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import grpc
from grpc import StatusCode

from foretell.api.errors import IdleError, InputError, OverloadedError, UnavailableError
from foretell.api.status import Status
from foretell.api.wire import OPEN_KEY
from foretell.client.runtime import keep_status
from foretell.services.edge.pool import Pool, Replica
from foretell.services.hop import ID_KEY

_ATTEMPTS = 3
_MAX_UNSTARTED = {True: 1024, False: 64}  # by whether the first message is a stream's config, and so small
_ENDED = (grpc.aio.AioRpcError, asyncio.InvalidStateError)  # from a write to a call that has its status


@dataclass
class Route:
    """A public method."""

    path: str
    streams_input: bool
    streams_output: bool
    application: str
    pool: Pool
    unstarted: deque["Relay"] = field(default_factory=deque)
    """The calls whose first message has not arrived. No replica knows of them."""


class Taps(NamedTuple):
    """They see a stream's messages as they pass, its config aside. The stream waits for them."""

    request: Callable[[bytes], None] = lambda _: None
    reply: Callable[[bytes], None] = lambda _: None


class Relay:
    def __init__(
        self,
        context: grpc.aio.ServicerContext[bytes, bytes],
        route: Route,
        headers: dict[str, str],
        idle_seconds: float,
        taps: Taps,
    ) -> None:
        """`headers` go to the replica."""
        self._context, self._route, self._headers, self._taps = context, route, headers, taps
        self._idle_seconds, self._idle = idle_seconds, asyncio.timeout(None)
        self._awaited: set[str] = set()
        """What the client has to do: send, read, or both. Only such time counts as idle."""
        self._ending: Exception | None = None
        self.reply: bytes | None = None
        """A unary method's. It leaves with the status, which saves a robot two trips through gRPC."""

    async def run(self) -> Status:
        """A call that a replica refuses is offered to the next."""
        try:
            async with self._idle:
                first = await self._read_first()
                for attempt, replica in enumerate((await self._route.pool.wait())[:_ATTEMPTS]):
                    if attempt and not replica.ready:  # It has gone meanwhile.
                        continue
                    status, admitted = await self._offer(replica, first)
                    if admitted or status.kind not in ("overloaded", "unavailable"):
                        break
        except TimeoutError:
            verb = "read" if "read" in self._awaited else "sent"
            raise self._ending or IdleError(
                f"the client {verb} nothing for {self._idle_seconds:g} s"
            ) from None
        if status.code is StatusCode.RESOURCE_EXHAUSTED and not status.kind:
            raise OverloadedError("the server has too many calls; try again later")
        if status.code in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED) and not status.kind:
            raise UnavailableError("the model's process stopped or is not ready; try again")
        return status

    async def _read_first(self) -> bytes:
        """Empty calls must not keep others out, and large messages take memory. So the oldest gives way."""
        (unstarted := self._route.unstarted).append(self)
        if len(unstarted) > _MAX_UNSTARTED[self._route.streams_input]:
            (oldest := unstarted.popleft())._ending = OverloadedError("too many calls have sent no request")
            oldest._set_deadline(0)
        try:
            first = await self._await_client("sent", self._context.read())
        finally:
            if self._ending is None:
                unstarted.remove(self)
        if first is grpc.aio.EOF:
            raise InputError("the call has no request; the first message of a stream must be its config")
        return bytes(first)

    async def _offer(self, replica: Replica, first: bytes) -> tuple[Status, bool]:
        """The replica's status, and whether it admitted the call."""
        metadata: Sequence[Any] = (*self._headers.items(), replica.credential)
        route, channel = self._route, replica.channel
        call: Any
        with contextlib.ExitStack() as stack:
            replica.calls += 1
            stack.callback(lambda: setattr(replica, "calls", replica.calls - 1))
            if route.streams_input:
                call = keep_status(channel.stream_stream(route.path)(metadata=metadata))
            else:
                method: Any = channel.unary_stream if route.streams_output else channel.unary_unary
                call = method(route.path)(first, metadata=metadata)
            stack.callback(call.cancel)
            if route.streams_input:
                with contextlib.suppress(*_ENDED):
                    await call.write(first)
            if route.streams_output:
                admitted = OPEN_KEY in await call.initial_metadata()
            else:
                admitted = await call.code() is StatusCode.OK
            if admitted:
                await self._context.send_initial_metadata(((OPEN_KEY, "1"), (ID_KEY, self._headers[ID_KEY])))
                if route.streams_input:
                    stack.callback(asyncio.create_task(self._forward_requests(call)).cancel)
                await self._forward_replies(call)
            status = Status.of(await call.code(), await call.details(), await call.trailing_metadata())
        return status, admitted

    async def _forward_requests(self, call: Any) -> None:
        with contextlib.suppress(*_ENDED):
            while (data := await self._await_client("sent", self._context.read())) is not grpc.aio.EOF:
                self._taps.request(data)
                await call.write(data)
            await call.done_writing()

    async def _forward_replies(self, call: Any) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError):
            if not self._route.streams_output:
                self.reply = await call
                return
            while (data := await call.read()) is not grpc.aio.EOF:
                self._taps.reply(data)
                await self._await_client("read", self._context.write(data))

    async def _await_client(self, verb: str, operation: Awaitable[Any]) -> Any:
        self._awaited.add(verb)
        self._set_deadline(self._idle_seconds)
        result = await operation
        self._awaited.remove(verb)
        self._set_deadline(self._idle_seconds if self._awaited else None)
        return result

    def _set_deadline(self, seconds: float | None) -> None:
        if not self._idle.expired():
            self._idle.reschedule(None if seconds is None else asyncio.get_running_loop().time() + seconds)
