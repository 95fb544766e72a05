"""`/v1/chat/completions`."""

import base64
import json
import secrets
import time
from collections.abc import AsyncGenerator
from dataclasses import asdict
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request
from pydantic import BeforeValidator, Field

from foretell.api.defaults import RequestDefaults
from foretell.api.errors import InputError
from foretell.api.vision import Answer, Delta, DescribeOptions, Message, answer_of
from foretell.client.stream import AsyncRemoteStream
from foretell.services.adapters.errors import Fields
from foretell.services.adapters.models import models_of
from foretell.services.adapters.transport import EVENTS, JSON, Reply, event, loads

router = APIRouter()

_TILES = {"auto": None, "low": 1, "high": 4}


def _nothing(value: object) -> None:
    if value:
        raise ValueError("this server does not support it")


_Empty = Annotated[None, BeforeValidator(_nothing)]


class _Text(Fields):
    type: Literal["text"]
    text: str


class _Url(Fields):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"


class _Image(Fields):
    type: Literal["image_url"]
    image_url: Annotated[_Url, BeforeValidator(lambda url: {"url": url} if isinstance(url, str) else url)]

    def data(self) -> bytes:
        head, _, content = self.image_url.url.partition(",")
        if not (head.startswith("data:") and head.endswith(";base64")):
            raise InputError("an image must be inline, as a base64 data: URL; the server fetches nothing")
        try:
            return base64.b64decode("".join(content.split()), validate=True)
        except ValueError:
            raise InputError("an image's data is not valid base64") from None


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[Annotated[_Text | _Image, Field(discriminator="type")]],
        BeforeValidator(lambda text: [{"type": "text", "text": text}] if isinstance(text, str) else text),
    ]
    annotations: _Empty = None
    tool_calls: _Empty = None


class _Streaming(Fields):
    include_usage: bool = False
    include_obfuscation: bool = False


class _Format(Fields):
    type: Literal["text"]


class _Body(Fields):
    messages: list[_Message] = Field(min_length=1)
    model: str = ""
    max_tokens: int = DescribeOptions.max_tokens
    max_completion_tokens: int | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    stop: str | tuple[str, ...] = ()
    stream: bool = False
    stream_options: _Streaming = _Streaming()

    # Allowed only at the values that change nothing.
    n: Literal[1] = 1
    frequency_penalty: _Empty = None
    presence_penalty: _Empty = None
    logprobs: _Empty = None
    logit_bias: _Empty = None
    tools: _Empty = None
    tool_choice: Literal["none", "auto"] = "none"
    response_format: _Format | None = None
    modalities: list[Literal["text"]] | None = None

    # Book-keeping, which has no bearing on the answer.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    parallel_tool_calls: Any = None

    def conversation(self) -> list[Message]:
        return [
            Message(
                "system" if message.role == "developer" else message.role,
                tuple(part.text if isinstance(part, _Text) else part.data() for part in message.content),
            )
            for message in self.messages
        ]

    def options(self, server: RequestDefaults) -> DescribeOptions:
        """OpenAI's clients expect another sample each time, unless they or the server fix the seed."""
        details = (p.image_url.detail for m in self.messages for p in m.content if isinstance(p, _Image))
        given = self.given("max_tokens", "temperature", "top_p", "top_k", "seed", "stop")
        given["seed"] = given.get("seed", server.defaults.get("seed", secrets.randbits(32))) % 2**32
        if self.max_completion_tokens is not None:
            given["max_tokens"] = self.max_completion_tokens
        if tiles := max(filter(None, map(_TILES.get, details)), default=None):
            given["tiles"] = tiles
        if isinstance(self.stop, str):
            given["stop"] = (self.stop,)
        return DescribeOptions(**given)


@router.post("/v1/chat/completions")
async def completions(request: Request) -> Reply:
    models = models_of(request)
    model, body = (await models.about("vlm")).model, _Body.parse(loads(await request.body()))
    events = models.client("vlm", request).chat(body.conversation(), body.options(models.defaults("vlm")))
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
    if body.stream:
        return Reply(_streamed(events, head, body.stream_options.include_usage), EVENTS)
    return Reply(_whole(events, head), JSON)


async def _whole(
    events: AsyncRemoteStream[Delta | Answer], head: dict[str, Any]
) -> AsyncGenerator[str, None]:
    async with events:
        answer = answer_of([item async for item in events])
    choice = _choice(answer, message={"role": "assistant", "content": answer.text, "refusal": None})
    fields = {"choices": [choice], "usage": _usage(answer), "stats": asdict(answer.stats)}
    yield json.dumps({**head, "object": "chat.completion", **fields})


async def _streamed(
    events: AsyncRemoteStream[Delta | Answer], head: dict[str, Any], usage: bool
) -> AsyncGenerator[str, None]:
    head, role = {**head, "object": "chat.completion.chunk"}, {"role": "assistant"}
    async with events:
        async for item in events:
            if isinstance(item, Delta):
                yield event({**head, "choices": [_choice(None, delta={**role, "content": item.text})]})
                role = {}
            else:
                yield event({**head, "choices": [_choice(item, delta=role)], "stats": asdict(item.stats)})
                if usage:
                    yield event({**head, "choices": [], "usage": _usage(item)})
    yield "data: [DONE]\n\n"


def _choice(answer: Answer | None, **content: object) -> dict[str, Any]:
    reason = answer and ("length" if answer.finish == "length" else "stop")
    return {"index": 0, **content, "logprobs": None, "finish_reason": reason}


def _usage(answer: Answer) -> dict[str, Any]:
    return {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.stats.tokens,
        "total_tokens": answer.prompt_tokens + answer.stats.tokens,
        "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
    }
