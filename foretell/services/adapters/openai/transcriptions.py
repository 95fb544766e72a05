"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

import asyncio
import contextlib
import json
import math
import zlib
from collections.abc import AsyncGenerator
from dataclasses import asdict, replace
from typing import Any, Literal

import babel
from fastapi import APIRouter, Request
from pydantic import Field, field_validator
from starlette.datastructures import UploadFile

from foretell.api.events import Done, Event, Final, Segment, Transcript, join_segments
from foretell.api.options import MAX_TRACK, AudioFormat, HotWord, Task, TranscribeOptions
from foretell.client.client import AsyncClient
from foretell.media.cues import SubtitleOptions
from foretell.media.source import open_audio
from foretell.media.subtitles import format_subtitles
from foretell.services.adapters.errors import FieldError, Fields
from foretell.services.adapters.models import models_of
from foretell.services.adapters.transport import EVENTS, JSON, Reply, event, uploaded

router = APIRouter()

_TYPES = {"json": JSON, "verbose_json": JSON, "text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}
_LISTS = ("languages", "keywords", "timestamp_granularities")
_MAX_FIELDS, _MAX_FIELD_BYTES = 1100, 40_000  # every hot word, and the longest prompt
_MAX_WARNING_CHARACTERS = 1000  # in a header, for which proxies allow a few kB


class Hints(Fields):
    """What a file and a Realtime session have in common."""

    model: str = ""
    language: str = ""
    languages: list[str] = []  # noqa: RUF012
    prompt: str = ""
    keywords: list[str] = []  # noqa: RUF012

    @field_validator("model")
    @classmethod
    def _check_model(cls, model: str) -> str:
        if "diarize" in model:
            raise ValueError("this server does not tell speakers apart")
        return model

    def options(self, **others: Any) -> TranscribeOptions:
        if self.given("language", "languages"):
            others["languages"] = tuple(filter(None, [self.language, *self.languages]))
        if self.given("keywords"):
            others["hot_words"] = tuple(map(HotWord, filter(None, self.keywords)))
        return TranscribeOptions(**self.given("prompt"), **others)


class _Form(Hints):
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    timestamp_granularities: list[Literal["word", "segment"]] = []  # noqa: RUF012
    stream: bool = False
    temperature: float = Field(0.0, ge=0, le=1)  # a hint; the text is the likeliest one, whatever it says
    chunking_strategy: Literal["auto"] = "auto"
    audio_track: int | None = Field(None, ge=0, le=MAX_TRACK)
    max_line_width: int | None = None
    max_line_count: int | None = None


@router.post("/v1/audio/transcriptions")
async def transcriptions(request: Request) -> Reply:
    return await _reply(request, "transcribe")


@router.post("/v1/audio/translations")
async def translations(request: Request) -> Reply:
    return await _reply(request, "translate")


async def _reply(request: Request, task: Task) -> Reply:
    client = models_of(request).client("asr", request)
    parts, upload = await uploaded(request, max_fields=_MAX_FIELDS, max_part_size=_MAX_FIELD_BYTES)
    with contextlib.ExitStack() as stack:
        stack.callback(upload.file.close)
        fields: dict[str, Any] = {}
        for key, value in parts.multi_items():
            if (name := key.removesuffix("[]")) in _LISTS:
                fields.setdefault(name, []).append(value)
            elif name != "file":
                fields[name] = value
        form = _Form.parse(fields)
        if form.timestamp_granularities and form.response_format != "verbose_json":
            raise FieldError("timestamp_granularities", "it needs the response_format verbose_json")
        if form.stream and form.response_format not in ("json", "text"):
            raise FieldError("stream", "it needs the response_format json or text")
        size = SubtitleOptions.pick(form.model_dump(exclude_none=True))
        if not (has_cues := form.response_format in ("srt", "vtt")) and size:
            raise FieldError(next(iter(size)), "it needs the response_format srt or vtt")
        subtitles = SubtitleOptions(**size)
        options = form.options(task=task, words=has_cues or "word" in form.timestamp_granularities)
        stack.pop_all()
    events = _events(client, upload, AudioFormat(track=form.audio_track), options)
    if form.stream:
        return Reply(_streamed(events), EVENTS)

    async def body() -> AsyncGenerator[str, None]:
        whole = Transcript.from_events([item async for item in events])
        if whole.warnings:  # Text and subtitles have no other place for them.
            text = "; ".join(whole.warnings).encode("unicode_escape").decode()
            reply.headers["Foretell-Warning"] = text[:_MAX_WARNING_CHARACTERS].strip()
        yield await asyncio.to_thread(_formatted, whole, form, task, subtitles)

    reply = Reply(body(), _TYPES[form.response_format])
    return reply


async def _events(
    client: AsyncClient, upload: UploadFile, audio_format: AudioFormat, options: TranscribeOptions
) -> AsyncGenerator[Event, None]:
    with upload.file, await asyncio.to_thread(open_audio, upload.file, audio_format) as audio:
        async with client.stream(audio.chunks, audio.format, options, live=False) as events:
            async for item in events:
                yield replace(item, warnings=tuple(audio.warnings)) if isinstance(item, Done) else item


async def _streamed(events: AsyncGenerator[Event, None]) -> AsyncGenerator[str, None]:
    seen, last = [], tuple[Segment, ...]()
    async with contextlib.aclosing(events):
        async for item in events:
            seen.append(item)
            if isinstance(item, Final) and item.segments:
                delta = join_segments([*last, *item.segments]).removeprefix(join_segments(last))
                last = item.segments[-1:]
                yield event({"type": "transcript.text.delta", "delta": delta})
    whole = Transcript.from_events(seen)
    yield event({"type": "transcript.text.done", **_result(whole)})


def _result(whole: Transcript) -> dict[str, Any]:
    warnings = {"warnings": whole.warnings} if whole.warnings else {}
    return {"text": whole.text, "stats": asdict(whole.stats), **warnings}


def _formatted(whole: Transcript, form: _Form, task: Task, subtitles: SubtitleOptions) -> str:
    if form.response_format == "text":
        return whole.text + "\n"
    if form.response_format == "srt" or form.response_format == "vtt":
        return format_subtitles(whole, form.response_format, subtitles)
    fields = _result(whole) | {"usage": {"type": "duration", "seconds": math.ceil(whole.duration)}}
    if form.response_format == "verbose_json":
        language = _name("en" if task == "translate" else whole.language or "")
        fields |= {"task": task, "language": language, "duration": whole.duration}
        fields["segments"] = [_segment(*pair) for pair in enumerate(whole.segments)]
        if "word" in form.timestamp_granularities:
            fields["words"] = [{"word": w.word, "start": w.start, "end": w.end} for w in whole.words]
    return json.dumps(fields)


def _name(code: str) -> str:
    """`english` for `en`. Whisper has a code of its own for Javanese."""
    return str(babel.Locale("en").languages.get({"jw": "jv"}.get(code, code), code)).lower()


def _segment(number: int, segment: Segment) -> dict[str, Any]:
    data = segment.text.encode()
    return {
        "id": number,
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "avg_logprob": math.log(max(segment.confidence, 1e-9)),
        "compression_ratio": len(data) / len(zlib.compress(data)),
        "no_speech_prob": segment.no_speech_prob,
        # Clients require these, and the pipeline does not report them.
        **{"seek": 0, "tokens": [], "temperature": 0.0},
    }
