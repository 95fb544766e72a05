"""The routes on which the page watches a named control stream. Nothing here can reach the robot."""

import asyncio
import base64
import io
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request, WebSocket

from foretell.api import wire
from foretell.api.control import Chunk
from foretell.api.errors import InputError, OptionError
from foretell.api.options import check_stream_name
from foretell.api.v1 import control_pb2 as pb
from foretell.api.vision import Picture
from foretell.media.picture import load_picture
from foretell.media.wire import decode_observation
from foretell.services.adapters.transport import first_to_end, receive
from foretell.services.apps.parsing import parse
from foretell.services.edge.names import StreamNames
from foretell.services.edge.trace import ControlTrace, TracedReply
from foretell.services.page import sockets

router = APIRouter()

_UPDATE_SECONDS = 0.1
_REST = 9  # times as long as an update took to make, so that a watcher takes at most a tenth of a core
_PICTURE_SIZE = 480, 480


@router.get("/robots/streams")
async def streams(request: Request) -> list[str]:
    robots: StreamNames[ControlTrace] = request.app.state.robots
    return robots.of(request.state.tenant)


@router.get("/robots/port")
async def port(request: Request) -> int:
    """The public gRPC port, for the page's example command."""
    return int(request.app.state.grpc_port)


@router.websocket("/robots")
async def watch(socket: WebSocket) -> None:
    """The page sends any message when it is ready for the next update, so none grows stale in a buffer."""
    ready = asyncio.Event()

    async def listen() -> None:
        while True:
            await receive(socket)
            ready.set()

    async def forward() -> None:
        check_stream_name(name := socket.query_params.get("stream", ""))
        async for update in _updates(socket.app.state.robots, socket.state.tenant, name):
            ready.clear()
            await socket.send_json({"type": "update", **update})
            await ready.wait()

    await sockets.serve(socket, first_to_end(forward(), listen()))


async def _updates(
    robots: StreamNames[ControlTrace], tenant: str, name: str
) -> AsyncIterator[dict[str, Any]]:
    """What is new each time, through one call after another. `live` is false after each, and before all."""
    if robots.get(tenant, name) is None:
        yield {"live": False, "first": False, "observation": None, "chunks": []}
    while True:
        while (trace := robots.get(tenant, name)) is None:
            await asyncio.sleep(_UPDATE_SECONDS)
        first, live, requests, replies = True, True, 0, 0
        while live:
            live, seconds = robots.get(tenant, name) is trace, 0.0
            request = trace.request if trace.num_requests > requests else b""
            unseen = [reply for reply in trace.replies if reply.number > replies]
            requests, replies = trace.num_requests, trace.num_replies
            if first or request or unseen or not live:
                began = time.monotonic()
                content = await asyncio.to_thread(_content, request, unseen)
                seconds = time.monotonic() - began
                yield {"live": live, "first": first, **content}
            first = False
            await asyncio.sleep(max(_UPDATE_SECONDS, _REST * seconds))


def _content(request: bytes, replies: Sequence[TracedReply]) -> dict[str, Any]:
    chunks = [
        asdict(wire.decode(Chunk, pb.ControlResponse.FromString(reply.data).chunk)) | {"delay": reply.delay}
        for reply in replies
    ]
    return {"observation": _observation(request) if request else None, "chunks": chunks}


def _observation(request: bytes) -> dict[str, Any] | None:
    try:
        seen = decode_observation(parse(pb.ControlRequest, request).observation)
        images = {camera: _thumbnail(picture) for camera, picture in seen.images.items()}
    except (InputError, OptionError):  # The policy refuses it too, and its chunk says why.
        return None
    fields = ("instruction", "episode", "step", "dry_steps")
    return {"images": images} | {name: getattr(seen, name) for name in fields}


def _thumbnail(picture: Picture) -> str:
    image, file = load_picture(picture), io.BytesIO()
    image.thumbnail(_PICTURE_SIZE)
    image.save(file, "JPEG", quality=90, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
