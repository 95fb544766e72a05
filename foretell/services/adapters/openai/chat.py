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
from foretell.api.structure import schema_text
from foretell.api.vision import Answer, Delta, DescribeOptions, Logprob, Message, answer_of
from foretell.client.stream import AsyncRemoteStream
from foretell.services.adapters.errors import FieldError, Fields
from foretell.services.adapters.models import models_of
from foretell.services.adapters.transport import EVENTS, JSON, Reply, event, loads

router = APIRouter()

_ANY_OBJECT = '{"type": "object"}'
_FULL_RESOLUTION = {"tiles": DescribeOptions.declared()["tiles"].le, "merge_blank": False}
"""The model cuts the tiles down to its own number."""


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
    name: Any = None  # The chat templates have no place for it.
    parsed: Any = None  # `.parse()` adds it to a reply, which a client may send back.
    prefix: Any = None  # Some clients mark a begun answer so.


class _Streaming(Fields):
    include_usage: bool = False
    include_obfuscation: bool = False


class _JsonSchema(Fields):
    schema_: str = Field(_ANY_OBJECT, alias="schema")
    name: Any = None
    description: Any = None
    strict: Any = None


class _Format(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    def options(self) -> dict[str, Any]:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise FieldError("response_format.json_schema", 'it goes with the type "json_schema"')
        if self.type == "text":
            return {"schema": None, "choices": (), "regex": None, "grammar": None}
        return {"schema": self.json_schema.schema_ if self.json_schema else _ANY_OBJECT}


class _StructuredOutputs(Fields):
    """vLLM's extension."""

    schema_: str | None = Field(None, alias="json")
    choices: list[str] | None = Field(None, alias="choice", min_length=1)
    regex: str | None = None
    grammar: str | None = None
    json_object: bool = False
    # JSON has neither of these anyway, unless its schema asks.
    disable_any_whitespace: Any = None
    disable_additional_properties: Any = None

    def options(self) -> dict[str, Any]:
        schema = self.schema_ or (_ANY_OBJECT if self.json_object else None)
        return self.given("choices", "regex", "grammar") | ({"schema": schema} if schema else {})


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
    response_format: _Format | None = None
    structured_outputs: _StructuredOutputs = _StructuredOutputs.model_validate({})
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    # Allowed only at the values that change nothing.
    n: Literal[1] = 1
    frequency_penalty: _Empty = None
    presence_penalty: _Empty = None
    logit_bias: _Empty = None
    tools: list[Any] = Field(default_factory=list)  # The model may leave them unused, and always does.
    tool_choice: Literal["none", "auto"] = "none"
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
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
        begun = self.messages[-1].role == "assistant"
        for name, value in {"continue_final_message": begun, "add_generation_prompt": not begun}.items():
            if getattr(self, name) not in (None, value):
                raise FieldError(name, "a last message is continued if, and only if, it is the assistant's")
        return [
            Message(
                "system" if message.role == "developer" else message.role,
                tuple(part.text if isinstance(part, _Text) else part.data() for part in message.content),
            )
            for message in self.messages
        ]

    def options(self, server: RequestDefaults) -> DescribeOptions:
        """OpenAI's clients expect another sample each time, unless they or the server fix the seed."""
        details = {p.image_url.detail for m in self.messages for p in m.content if isinstance(p, _Image)}
        given = self.given("max_tokens", "temperature", "top_p", "top_k", "seed", "stop")
        given["seed"] = given.get("seed", server.defaults.get("seed", secrets.randbits(32))) % 2**32
        if self.max_completion_tokens is not None:
            given["max_tokens"] = self.max_completion_tokens
        if "high" in details:
            given |= _FULL_RESOLUTION
        elif details == {"low"}:
            given["tiles"] = 1
        if isinstance(self.stop, str):
            given["stop"] = (self.stop,)
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "it needs logprobs to be true")
        if self.logprobs:
            given["logprobs"] = self.top_logprobs
        structured, formatted = self.structured_outputs.options(), self.response_format
        if structured and formatted and formatted.type != "text":
            raise FieldError("structured_outputs", "it cannot be used together with response_format")
        return DescribeOptions(**given | (formatted.options() if formatted else {}) | structured)


def _with_schemas_as_text(body: Any) -> Any:
    """Elsewhere in a request a null counts as left out, but in a schema it is a value."""
    for *path, key in ("response_format", "json_schema", "schema"), ("structured_outputs", "json"):
        holder = body
        for name in path:
            holder = holder.get(name) if isinstance(holder, dict) else None
        if isinstance(holder, dict) and holder.get(key) is not None:
            holder[key] = schema_text(holder[key], ".".join([*path, key]))
    return body


@router.post("/v1/chat/completions")
async def completions(request: Request) -> Reply:
    models = models_of(request)
    model, body = (
        (await models.about("vlm")).model,
        _Body.parse(_with_schemas_as_text(loads(await request.body()))),
    )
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
    choice["logprobs"] = _logprobs(answer)
    fields = {"choices": [choice], "usage": _usage(answer), "stats": asdict(answer.stats)}
    yield json.dumps({**head, "object": "chat.completion", **fields})


async def _streamed(
    events: AsyncRemoteStream[Delta | Answer], head: dict[str, Any], usage: bool
) -> AsyncGenerator[str, None]:
    head, role = {**head, "object": "chat.completion.chunk"}, {"role": "assistant"}
    async with events:
        async for item in events:
            if isinstance(item, Delta):
                choice = _choice(None, delta={**role, "content": item.text})
                yield event({**head, "choices": [choice | {"logprobs": _logprobs(item)}]})
                role = {}
            else:
                yield event({**head, "choices": [_choice(item, delta=role)], "stats": asdict(item.stats)})
                if usage:
                    yield event({**head, "choices": [], "usage": _usage(item)})
    yield "data: [DONE]\n\n"


def _choice(answer: Answer | None, **content: object) -> dict[str, Any]:
    choice = {"index": 0, **content, "logprobs": None, "finish_reason": None}
    if answer is not None:
        choice["finish_reason"] = "length" if answer.finish == "length" else "stop"
        if answer.looped:
            choice["stop_reason"] = "repetition"
        if answer.choices:
            choice["probabilities"] = {each.text: each.probability for each in answer.choices}
    return choice


def _logprobs(item: Delta | Answer) -> dict[str, Any] | None:
    def fields(each: Logprob) -> dict[str, Any]:
        return {"token": each.token, "logprob": each.logprob, "bytes": list(each.utf8)}

    content = [fields(token) | {"top_logprobs": [*map(fields, token.top)]} for token in item.logprobs]
    return {"content": content, "refusal": None} if content else None


def _usage(answer: Answer) -> dict[str, Any]:
    return {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.stats.tokens,
        "total_tokens": answer.prompt_tokens + answer.stats.tokens,
        "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
    }
