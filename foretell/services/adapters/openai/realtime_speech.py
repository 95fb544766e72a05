"""Realtime's responses, which here only read a given text aloud. OpenAI's Agents SDK speaks this way."""

import base64
import contextlib
import secrets
from collections.abc import AsyncGenerator
from typing import Any, Literal

from foretell.api.speak import OUTPUT_RATE
from foretell.client.client import AsyncClient
from foretell.media.writers import AudioCodec
from foretell.services.adapters.errors import FieldError, Fields
from foretell.services.adapters.openai.realtime_items import Message
from foretell.services.adapters.openai.realtime_settings import Output
from foretell.services.adapters.openai.speech import sound

_CODECS: dict[str, AudioCodec] = {"audio/pcm": "pcm", "audio/pcmu": "mulaw", "audio/pcma": "alaw"}


class _Text(Fields):
    type: Literal["input_text"]
    text: str


class _Message(Fields):
    type: Literal["message"] = "message"
    role: Literal["user"] = "user"
    content: tuple[_Text]


class _Response(Fields):
    input: tuple[_Message]
    instructions: str
    output_modalities: tuple[Literal["audio"]] = ("audio",)
    conversation: Literal["auto", "none"] = "none"


async def respond(client: AsyncClient, output: Output, fields: Any) -> AsyncGenerator[Message, None]:
    text, name = _Response.parse(fields).input[0].content[0].text, f"resp_{secrets.token_hex(10)}"
    if output.format.type == "audio/pcm" and output.format.rate not in (None, OUTPUT_RATE):
        raise FieldError("audio.output.format.rate", f"this server supports only {OUTPUT_RATE}")
    response = {"id": name, "object": "realtime.response", "output": []}
    place = {"response_id": name, "item_id": f"item_{name}", "output_index": 0, "content_index": 0}
    async with contextlib.aclosing(sound(client, text, output, _CODECS[output.format.type])) as parts:
        data = await anext(parts, b"")  # Text that is refused raises here, before there is a response.
        yield {"type": "response.created", "response": {**response, "status": "in_progress"}}
        while isinstance(data, bytes) and data:
            yield {"type": "response.output_audio.delta", **place, "delta": base64.b64encode(data).decode()}
            data = await anext(parts, b"")
    yield {"type": "response.output_audio.done", **place}
    yield {"type": "response.done", "response": {**response, "status": "completed"}}


def is_reading(fields: Any) -> bool:
    """Any other response needs a language model, and to read its prompt aloud would be a wrong answer."""
    return isinstance(fields, dict) and "verbatim" in str(fields.get("instructions")).lower()
