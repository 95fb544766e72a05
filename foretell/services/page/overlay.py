"""The overlay's link, and the WebSocket on which it follows a named stream."""

from fastapi import APIRouter, Request, WebSocket
from starlette.requests import HTTPConnection

from foretell.api.options import check_stream_name
from foretell.services import access
from foretell.services.adapters.models import models_of
from foretell.services.adapters.transport import first_to_end, receive
from foretell.services.edge.broadcast import Broadcast
from foretell.services.page import sockets

router = APIRouter()


def _stream_name(connection: HTTPConnection) -> str:
    models_of(connection).client("asr", connection)  # It says so if speech recognition is not served.
    check_stream_name(name := connection.query_params.get("stream", ""))
    return name


@router.get("/overlay/link")
async def link(request: Request) -> dict[str, str]:
    name, tenant = _stream_name(request), request.state.tenant
    return {"url": f"overlay?stream={name}" + (f"&pass={access.pass_for(tenant, name)}" if tenant else "")}


@router.get("/overlay/check")
async def check(request: Request) -> dict[str, str]:
    """It is refused as the socket would be. A browser tells a page why only for a request such as this."""
    return {"stream": _stream_name(request)}


@router.websocket("/overlay")
async def overlay(socket: WebSocket) -> None:
    """It ends if the follower sends anything."""
    broadcast: Broadcast = socket.app.state.broadcast

    async def forward() -> None:
        with broadcast.following(socket.state.tenant, _stream_name(socket)) as events:
            await socket.send_json({"type": "ready"})
            while True:
                await sockets.send_event(socket, await events.get())

    await sockets.serve(socket, first_to_end(forward(), receive(socket)))
