"""Runs the gateway on the edge's event loop."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator, Sequence

import uvicorn
from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from uvicorn.protocols.http.h11_impl import H11Protocol

from foretell.services.config import ServerOptions
from foretell.services.edge.guard import Guard


def _protocol(idle_seconds: float) -> type[H11Protocol]:
    class Protocol(H11Protocol):
        """h11 bounds the size of a request's headers. This bounds the wait for them."""

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._timer = self.loop.call_later(idle_seconds, self._check, None)

        def connection_lost(self, exc: Exception | None) -> None:
            self._timer.cancel()
            super().connection_lost(exc)

        def _check(self, earlier: object) -> None:
            if self not in self.connections:  # it has become a WebSocket
                return
            unused = self.cycle is earlier and (self.cycle is None or self.cycle.response_complete)
            if unused or self.transport.is_closing():
                self.transport.abort()
            else:
                self._timer = self.loop.call_later(idle_seconds, self._check, self.cycle)

    return Protocol


class Gateway(uvicorn.Server):
    task: asyncio.Task[None]

    async def finish(self, seconds: float) -> None:
        """Give the open requests and WebSockets that long to send their last words."""
        if tasks := {*self.server_state.tasks}:
            await asyncio.wait(tasks, timeout=seconds)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process's signals belong to Ray.


def start(app: FastAPI, listener: socket.socket, options: ServerOptions, digests: Sequence[str]) -> Gateway:
    """Serve `app` on the running event loop."""
    guarded, access = Guard(app, options, digests), options.access
    config = uvicorn.Config(
        CORSMiddleware(guarded, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"]),
        ssl_certfile=access.tls_certificate,
        ssl_keyfile=access.tls_key,
        proxy_headers=False,
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        http=_protocol(options.limits.idle_seconds),
        ws="websockets-sansio",
        ws_max_size=options.limits.message_bytes,
        ws_per_message_deflate=False,
        ws_ping_timeout=None,  # A pong waits behind audio that is held back.
    )
    config.load()
    if config.ssl is not None:
        # TLS 1.3's session tickets arrive as the client writes its request. One that reads in a thread and
        # writes in another, as openpi's does through `websockets.sync`, then loses some of its requests.
        config.ssl.num_tickets = 0
    listener.listen(socket.SOMAXCONN)
    gateway = Gateway(config)
    gateway.task = asyncio.create_task(gateway.serve([listener]))
    return gateway
