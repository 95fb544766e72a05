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
from foretell.client.client import AsyncClient
from foretell.media.writers import AudioCodec, AudioEncoder
from foretell.services.adapters.errors import Fields
from foretell.services.adapters.models import models_of
from foretell.services.adapters.transport import EVENTS, Reply, event, loads

router = APIRouter()

# Raw sound does not state its rate, so clients assume these.
_RAW_RATES = {"pcm": OUTPUT_RATE, "mulaw": TELEPHONE_RATE, "alaw": TELEPHONE_RATE}
_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg", "mulaw": "audio/pcmu", "alaw": "audio/pcma"}


class Delivery(Fields):
    """What a request and a Realtime session have in common."""

    voice: str | dict[Literal["id"], str] = ""
    speed: float = 1.0


class _Body(Delivery):
    input: str
    model: str = ""
    response_format: AudioCodec = "mp3"
    stream_format: Literal["audio", "sse"] = "audio"
    instructions: str = ""  # a hint about the delivery, which no voice here can follow
    seed: int = 0


@router.post("/v1/audio/speech")
async def speech(request: Request) -> Reply:
    client, body = models_of(request).client("tts", request), _Body.parse(loads(await request.body()))
    kind = body.response_format
    media_type = EVENTS if body.stream_format == "sse" else _TYPES.get(kind, f"audio/{kind}")
    return Reply(sound(client, body.input, body, kind, as_events=media_type == EVENTS), media_type)


async def _speak(client: AsyncClient, text: str, delivery: Delivery) -> AsyncGenerator[SpeakEvent, None]:
    if text.strip() and not any(map(str.isalnum, text)):
        # Frameworks send a reply sentence by sentence, and would give up over a closing emoji.
        yield Audio(pcm=bytes(OUTPUT_RATE // 5), sample_rate=OUTPUT_RATE)
        return
    given = delivery.given("voice", "speed", "seed")
    if isinstance(delivery.voice, dict):
        given["voice"] = delivery.voice.get("id")
    # Strict, since the status cannot change once there is sound.
    options = SpeakOptions(**given, encoding="s16le", sample_rate=None, strict=True)
    async with client.speak(text, options) as events:
        async for item in events:
            yield item


async def sound(
    client: AsyncClient, text: str, delivery: Delivery, kind: AudioCodec, *, as_events: bool = False
) -> AsyncGenerator[str | bytes, None]:
    def wrap(data: bytes) -> str | bytes:
        return (
            event({"type": "speech.audio.delta", "audio": base64.b64encode(data).decode()})
            if as_events
            else data
        )

    stats = Stats()
    with contextlib.closing(AudioEncoder(kind, _RAW_RATES.get(kind))) as encoder:
        async with contextlib.aclosing(_speak(client, text, delivery)) as events:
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
