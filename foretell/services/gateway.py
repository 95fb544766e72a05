"""The one public HTTP port."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Iterator

import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse


def create_app(readiness: Callable[[], Awaitable[dict[str, bool]]]) -> FastAPI:
    # FastAPI's documentation pages load scripts from other hosts.
    app = FastAPI(openapi_url=None)

    @app.get("/healthz")
    async def healthz() -> JSONResponse:
        services = await readiness()
        ready = all(services.values())
        return JSONResponse({"ready": ready, "services": services}, status_code=200 if ready else 503)

    return app


class _EmbeddedServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process's signals belong to Ray.


def start(app: FastAPI, listener: socket.socket) -> asyncio.Task[None]:
    """Serve `app` on the running event loop."""
    config = uvicorn.Config(app, lifespan="off", log_config=None, access_log=False, server_header=False)
    return asyncio.create_task(_EmbeddedServer(config).serve([listener]))
