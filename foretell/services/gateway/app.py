"""The routes, and the server that runs them."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException

from foretell.api.errors import ForetellError
from foretell.api.wire import MAX_MESSAGE_BYTES
from foretell.services.broadcast import Broadcast
from foretell.services.gateway import captions, errors, robots
from foretell.services.gateway.models import Models
from foretell.services.gateway.openai import catalogue, chat, realtime, speech, transcriptions

_PAGE = Path(__file__).with_name("page")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def create(
    models: Models, broadcast: Broadcast, readiness: Callable[[], Awaitable[dict[str, bool]]]
) -> FastAPI:
    # FastAPI's documentation pages load scripts from other hosts.
    app = FastAPI(openapi_url=None)
    app.state.models, app.state.broadcast = models, broadcast
    for module in (captions, catalogue, chat, realtime, robots, speech, transcriptions):
        app.include_router(module.router)

    async def refuse(request: Request, error: Exception) -> Response:
        return errors.respond(error)

    for kind in (ForetellError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)

    @app.get("/healthz")
    async def healthz() -> JSONResponse:
        services = await readiness()
        ready = all(services.values())
        return JSONResponse({"ready": ready, "services": services}, status_code=200 if ready else 503)

    for file in _PAGE.iterdir():
        path = {"index.html": "/", "overlay.html": "/overlay"}.get(file.name, f"/page/{file.name}")
        app.add_route(path, _serving(file))
    return app


def _serving(file: Path) -> Callable[[Request], Awaitable[Response]]:
    content = file.read_bytes()

    async def get(request: Request) -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=_TYPES.get(file.suffix))

    return get


class _EmbeddedServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process's signals belong to Ray.


def start(app: FastAPI, listener: socket.socket) -> asyncio.Task[None]:
    """Serve `app` on the running event loop."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        ws="websockets-sansio",
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_per_message_deflate=False,
        ws_ping_timeout=None,  # A pong waits behind audio that is held back.
    )
    return asyncio.create_task(_EmbeddedServer(config).serve([listener]))
