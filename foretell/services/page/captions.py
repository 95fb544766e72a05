"""The WebSockets behind the page's captions and the overlay. They are private to the page."""

from collections.abc import AsyncIterator
from dataclasses import asdict
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, WebSocket
from pydantic import Field

from foretell.api.events import Done, Event, Final, Partial
from foretell.api.options import AudioFormat, Encoding, TranscribeOptions, check_stream_name
from foretell.media.cues import CueBuilder, SubtitleOptions
from foretell.media.subtitles import SubtitleWriter
from foretell.services import access
from foretell.services.adapters.errors import Fields
from foretell.services.adapters.models import models_of
from foretell.services.adapters.transport import accepted, first_to_end, loads, receive
from foretell.services.edge.broadcast import Broadcast

router = APIRouter()


class _Config(Fields):
    encoding: Encoding = "container"
    sample_rate: int = AudioFormat.sample_rate
    start: float = Field(0.0, ge=0, le=1e9)
    """Seconds. A recording that carries on starts where the last one ended."""
    language: str = ""
    name: str = ""
    max_line_width: int = SubtitleOptions.max_line_width
    max_line_count: int = SubtitleOptions.max_line_count


async def _report(socket: WebSocket, error: dict[str, Any]) -> None:
    await socket.send_json({"type": "error", "message": error["message"]})


def _message(event: Event) -> dict[str, Any]:
    return {"type": type(event).__name__.lower(), **asdict(event)}


@router.websocket("/captions")
async def captions(socket: WebSocket) -> None:
    """The config as text, audio as binary messages, and any text to end it.

    A final brings the SRT `cues` that it settles, and `pending` ones, which stand if no more arrives.
    """

    async def audio() -> AsyncIterator[bytes]:
        while isinstance(data := await receive(socket), bytes):
            yield data

    async with accepted(socket, partial(_report, socket)):
        client, config = models_of(socket).client("asr", socket), _Config.parse(loads(await receive(socket)))
        languages = tuple(config.language.replace(",", " ").split())
        builder = CueBuilder(SubtitleOptions.from_values(config.model_dump()), start=config.start)
        srt = SubtitleWriter("srt").cue
        async with client.stream(
            audio(),
            AudioFormat(encoding=config.encoding, sample_rate=config.sample_rate),
            TranscribeOptions(words=True, languages=languages)
            if languages
            else TranscribeOptions(words=True),
            start_sample=round(config.start * config.sample_rate),
            name=config.name or None,
        ) as events:
            await socket.send_json({"type": "ready"})
            async for event in events:
                if isinstance(event, Final):
                    cues = {
                        "cues": [*map(srt, builder.add(event))],
                        "pending": [*map(srt, builder.preview())],
                    }
                    await socket.send_json(_message(event) | cues)
                elif isinstance(event, Done):
                    await socket.send_json(
                        _message(event) | {"cues": [*map(srt, builder.flush(event.duration))]}
                    )
                elif isinstance(event, Partial):
                    await socket.send_json(_message(event))


@router.get("/overlay/link")
async def link(request: Request) -> dict[str, str]:
    check_stream_name(name := request.query_params.get("stream", ""))
    tenant = request.state.tenant
    return {"url": f"overlay?stream={name}" + (f"&pass={access.pass_for(tenant, name)}" if tenant else "")}


@router.websocket("/overlay")
async def overlay(socket: WebSocket) -> None:
    """It ends if the follower sends anything."""
    broadcast: Broadcast = socket.app.state.broadcast

    async def forward(name: str) -> None:
        with broadcast.following(socket.state.tenant, name) as events:
            await socket.send_json({"type": "ready"})
            while True:
                await socket.send_json(_message(await events.get()))

    async with accepted(socket, partial(_report, socket)):
        models_of(socket).client("asr", socket)
        check_stream_name(name := socket.query_params.get("stream", ""))
        await first_to_end(forward(name), receive(socket))
