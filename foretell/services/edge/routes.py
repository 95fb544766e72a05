"""The routes."""

import asyncio
import logging

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from foretell.api.errors import ForetellError
from foretell.services.adapters import errors, robots
from foretell.services.adapters.models import Models
from foretell.services.adapters.openai import catalogue, chat, realtime, speech, transcriptions
from foretell.services.edge.front_door import FrontDoor
from foretell.services.page import captions, files, monitor, overlay, recordings

logger = logging.getLogger(__name__)


def create(models: Models, front_door: FrontDoor) -> FastAPI:
    # FastAPI's documentation pages load scripts from other hosts.
    app = FastAPI(openapi_url=None)
    app.state.models, app.state.broadcast, app.state.robots = models, front_door.broadcast, front_door.robots
    app.state.grpc_port = front_door.port
    page = (captions, files, monitor, overlay, recordings)
    for module in (*page, catalogue, chat, realtime, robots, speech, transcriptions):
        app.include_router(module.router)

    async def refuse(request: Request, error: Exception) -> Response:
        if not isinstance(error, ForetellError | HTTPException | ClientDisconnect):
            logger.error("Request %s failed", getattr(request.state, "request_id", "-"), exc_info=error)
        return errors.respond(error)

    for kind in (ForetellError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)

    @app.get("/healthz")
    async def healthz() -> JSONResponse:
        services = front_door.readiness()
        ready = all(services.values())
        return JSONResponse({"ready": ready, "services": services}, status_code=200 if ready else 503)

    @app.get("/livez")
    async def livez() -> JSONResponse:
        return JSONResponse({"live": True})

    @app.get("/metrics")
    async def metrics() -> Response:
        pools = models.applications
        await asyncio.gather(*(pool.ask() for pool in pools.values()))
        answers = {name: pool.about if pool.ready() else None for name, pool in pools.items()}
        return Response(front_door.metrics.render(answers), media_type="text/plain; version=0.0.4")

    return app
