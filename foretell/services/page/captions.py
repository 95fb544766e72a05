"""The WebSocket that captions the page's audio. It is private to the page.

The page resumes as the gRPC clients do. It keeps its audio, and after a break opens a new socket at the end
of its last final. So the server keeps nothing of a broken stream, and may restart.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request, WebSocket
from pydantic import Field

from foretell.api.errors import IdleError
from foretell.api.events import CONTEXT_FINALS, Final, Partial, Progress, Stats
from foretell.api.options import AudioFormat, TranscribeOptions, check_stream_name
from foretell.client.protocols import TranscribeProtocol
from foretell.client.stream import AsyncRemoteStream
from foretell.services.adapters.errors import Fields
from foretell.services.adapters.models import models_of
from foretell.services.adapters.transport import loads, receive
from foretell.services.edge.names import NameInUseError
from foretell.services.page import sockets

router = APIRouter()

_STALL_SECONDS = 5.0  # The page sends audio all the time, silence included, until it ends the stream.


class _Earlier(Fields):
    text: str
    language: str
    start: float
    end: float
    confidence: float


class _Config(Fields):
    start_sample: int = 0
    live: bool = True
    language: str = ""
    name: str = ""
    stream_id: str = Field("", max_length=64)
    earlier: list[_Earlier] = Field([], max_length=CONTEXT_FINALS)


class _Protocol(TranscribeProtocol):
    """The page does the resuming, so it gives the earlier finals, and is given `Progress`."""

    def __init__(self, options: TranscribeOptions, live: bool, start: int, earlier: Sequence[Final]) -> None:
        super().__init__(AudioFormat(encoding="s16le"), options, live, start)
        self._earlier[0].extend(earlier)

    def receive(self, reply: Any) -> Any:
        event = super().receive(reply)
        return Progress(reply.progress.time) if reply.HasField("progress") else event


@router.get("/captions/languages")
async def languages(request: Request) -> Sequence[str]:
    return (await models_of(request).about("asr")).languages


@router.websocket("/captions")
async def captions(socket: WebSocket) -> None:
    """The config as text, 16-bit samples at 16 kHz as binary messages, and any text to end them."""
    await sockets.serve(socket, _caption(socket))


async def _caption(socket: WebSocket) -> None:
    connection = replace(models_of(socket).client("asr", socket)._connection, resume_seconds=0)
    config = _Config.parse(loads(await _receive(socket)))
    options = TranscribeOptions(words=True)
    if config.language:
        options = TranscribeOptions(words=True, languages=(config.language,))
    earlier = [Final(**dict(final), segments=(), words=(), stats=Stats()) for final in config.earlier]
    protocol = _Protocol(options, config.live, config.start_sample, earlier)
    heard = publish = None

    async def audio() -> AsyncIterator[bytes]:
        while isinstance(data := await _receive(socket), bytes):
            if heard:
                heard()
            yield data

    async with contextlib.AsyncExitStack() as stack:
        if config.name:
            check_stream_name(config.name)
            # Captions matter more than their overlay, so they go on without a name that is in use.
            with contextlib.suppress(NameInUseError):
                name = socket.app.state.broadcast.publishing(
                    socket.state.tenant, config.name, config.stream_id
                )
                heard, publish = await stack.enter_async_context(name)
        events = await stack.enter_async_context(AsyncRemoteStream(connection, protocol, audio()))
        await socket.send_json({"type": "ready", "name_in_use": bool(config.name) and publish is None})
        async for event in events:
            if publish and isinstance(event, Partial | Final):
                publish(event)
            await sockets.send_event(socket, event)


async def _receive(socket: WebSocket) -> str | bytes:
    """A socket that has stalled on its way here ends, which frees its name and its share of the model."""
    try:
        async with asyncio.timeout(_STALL_SECONDS):
            return await receive(socket)
    except TimeoutError:
        raise IdleError(f"the page sent nothing for {_STALL_SECONDS:g} s") from None
