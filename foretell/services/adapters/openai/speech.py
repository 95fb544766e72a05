"""`/v1/audio/speech`."""

import base64
import contextlib
from collections.abc import AsyncGenerator
from dataclasses import asdict
from typing import Literal

from fastapi import APIRouter, Request

from foretell.api.errors import ModelError
from foretell.api.events import Stats
from foretell.api.speak import OUTPUT_RATE, TELEPHONE_RATE, Audio, SpeakEvent, SpeakOptions, Spoken
from foretell.client.stream import AsyncRemoteStream
from foretell.media.writers import AudioCodec, AudioEncoder
from foretell.services.adapters.errors import Fields
from foretell.services.adapters.models import models_of
from foretell.services.adapters.transport import EVENTS, Reply, event, loads

router = APIRouter()

# Raw sound does not state its rate, so clients assume these.
_RAW_RATES = {"pcm": OUTPUT_RATE, "mulaw": TELEPHONE_RATE, "alaw": TELEPHONE_RATE}
_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg", "mulaw": "audio/pcmu", "alaw": "audio/pcma"}


class _Body(Fields):
    input: str
    model: str = ""
    voice: str | dict[Literal["id"], str] = ""
    response_format: AudioCodec = "mp3"
    stream_format: Literal["audio", "sse"] = "audio"
    speed: float = 1.0
    instructions: str = ""  # a hint about the delivery, which no voice here can follow
    seed: int = 0


@router.post("/v1/audio/speech")
async def speech(request: Request) -> Reply:
    client, body = models_of(request).client("tts", request), _Body.parse(loads(await request.body()))
    given = body.given("voice", "speed", "seed")
    if isinstance(body.voice, dict):
        given["voice"] = body.voice.get("id")
    # Strict, since the status cannot change once there is sound.
    events = client.speak(body.input, SpeakOptions(**given, encoding="s16le", sample_rate=None, strict=True))
    kind = body.response_format
    media_type = EVENTS if body.stream_format == "sse" else _TYPES.get(kind, f"audio/{kind}")
    return Reply(_parts(events, kind, as_events=media_type == EVENTS), media_type)


async def _parts(
    events: AsyncRemoteStream[SpeakEvent], kind: AudioCodec, *, as_events: bool
) -> AsyncGenerator[str | bytes, None]:
    def wrap(data: bytes) -> str | bytes:
        return (
            event({"type": "speech.audio.delta", "audio": base64.b64encode(data).decode()})
            if as_events
            else data
        )

    stats = Stats()
    with contextlib.closing(AudioEncoder(kind, _RAW_RATES.get(kind))) as encoder:
        async with events:
            async for item in events:
                if isinstance(item, Audio) and (data := encoder.add(item.pcm, item.sample_rate)):
                    yield wrap(data)
                elif isinstance(item, Spoken):
                    stats += item.stats
                    if item.error:
                        raise ModelError(item.error)
        if data := encoder.close():
            yield wrap(data)
    if as_events:
        usage = {"input_tokens": 0, "output_tokens": stats.tokens, "total_tokens": stats.tokens}
        yield event({"type": "speech.audio.done", "usage": usage, "stats": asdict(stats)})
