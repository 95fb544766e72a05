"""An application's replicas, as one front door knows them."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable, Iterable

import grpc

from foretell.api.errors import UnavailableError
from foretell.api.wire import MAX_MESSAGE_BYTES
from foretell.services import hop

ACCEPT_SECONDS = 5.0
"""How long a call may wait for an application that has no replica."""

_ASK_SECONDS, _QUICK_SECONDS, _ASKS_A_SECOND = 5.0, 0.1, 20


class Replica:
    def __init__(self, address: str, secret: str) -> None:
        options = (*hop.OPTIONS, ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES))
        if tls := hop.ray_tls():
            self.channel = grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(*tls), options)
        else:
            self.channel = grpc.aio.insecure_channel(address, options)
        self.credential = (hop.SECRET_KEY, secret)
        self.about: hop.About | None = None
        """None if it did not answer when it was last asked."""
        self.calls = self._calls_when_asked = 0

    @property
    def ready(self) -> bool:
        """The connection shows at once that its process has died."""
        connected = self.channel.get_state() is grpc.ChannelConnectivity.READY
        return connected and self.about is not None and not self.about.stopping

    @property
    def room(self) -> float:
        return (self.about.room if self.about else 0) + self._calls_when_asked - self.calls

    async def ask(self) -> hop.About | None:
        method: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = self.channel.unary_unary(hop.ABOUT_METHOD)
        try:
            reply = await method(b"", metadata=(self.credential,), timeout=_ASK_SECONDS)
            self.about, self._calls_when_asked = hop.About(**json.loads(reply)), self.calls
        except grpc.aio.AioRpcError:
            self.about = None
        return self.about


class Pool:
    def __init__(
        self,
        discover: Callable[[], Awaitable[Iterable[tuple[str, str]]]],
        record: Callable[[Iterable[hop.Report]], None],
    ) -> None:
        """`discover` gives addresses and secrets. A replica then stays for as long as it answers."""
        self._discover, self._record = discover, record
        self._replicas: dict[tuple[str, str], Replica] = {}
        self.about: hop.About | None = None
        """As a replica last said."""

    def ready(self) -> list[Replica]:
        """The one with the most room first. Among equals, the one with the fewest idle streams to wake."""
        return sorted((r for r in self._replicas.values() if r.ready), key=lambda r: (-r.room, r.calls))

    async def wait(self, seconds: float | None = ACCEPT_SECONDS) -> list[Replica]:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not (replicas := self.ready()):
                    await asyncio.sleep(_QUICK_SECONDS)
                return replicas
        raise UnavailableError("the model is not ready; try again later")

    async def ask(self) -> None:
        for about in filter(None, await asyncio.gather(*(r.ask() for r in self._replicas.values()))):
            self.about = about
            self._record(about.reports)

    async def follow(self, changed: Callable[[], Awaitable[None]]) -> None:
        while True:
            for found in {*await self._discover()} - self._replicas.keys():
                self._replicas[found] = Replica(*found)
            await self.ask()
            for found in [key for key, r in self._replicas.items() if not (r.about or r.calls)]:
                await self._replicas.pop(found).channel.close()
            await changed()
            await asyncio.sleep(
                max(1, len(self._replicas) / _ASKS_A_SECOND) if self.ready() else _QUICK_SECONDS
            )
