"""Conversions for the page's captions: a file into samples, and corrected lines into subtitles."""

import asyncio
import difflib
import json
from collections.abc import AsyncGenerator, Iterator
from itertools import pairwise
from typing import Annotated, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import Field
from starlette.datastructures import UploadFile

from foretell.api.errors import InputError
from foretell.api.events import Segment, Stats, Transcript, Word
from foretell.api.options import SAMPLE_RATE
from foretell.media.cues import SubtitleOptions
from foretell.media.lines import plain
from foretell.media.source import open_audio
from foretell.media.subtitles import format_subtitles
from foretell.services.adapters.errors import Fields
from foretell.services.adapters.transport import Reply, loads, uploaded

router = APIRouter()

_MAX_HOURS = 12
_TOO_LONG = f"the page takes up to {_MAX_HOURS} hours of audio; `foretell transcribe` takes any length"
# Together these bound the work of making cues. They allow about 18 hours of speech.
_MAX_LINES, _MAX_CHARACTERS, _MAX_WORDS = 50_000, 1_000_000, 200_000

_Seconds = Annotated[float, Field(ge=0, le=1e9)]


@router.get("/captions/limits")
async def limits(request: Request) -> dict[str, int]:
    """A browser reports an upload that is too large as a lost connection, so the page asks first."""
    return {"upload_bytes": request.state.limits.upload_bytes}


@router.post("/captions/decode")
async def decode(request: Request) -> Reply:
    """A file's 16-bit samples at 16 kHz, which the page keeps, plays and resumes as it does a microphone's.

    A fault may show only at the end of the file. So the samples are followed by a JSON list of warnings, and
    then by that list's size, in 4 bytes.
    """
    _, upload = await uploaded(request, max_fields=0)
    return Reply(_decoded(upload), "application/octet-stream")


async def _decoded(upload: UploadFile) -> AsyncGenerator[bytes, None]:
    with upload.file, await asyncio.to_thread(open_audio, upload.file) as audio:
        if (audio.duration or 0) > 3600 * _MAX_HOURS:
            raise InputError(_TOO_LONG)
        count = 0
        try:
            while chunk := await asyncio.to_thread(next, audio.chunks, b""):
                samples = np.frombuffer(chunk, "<f4")
                if (count := count + len(samples)) > 3600 * _MAX_HOURS * SAMPLE_RATE:
                    raise InputError(_TOO_LONG)
                yield (samples * 32768).round().clip(-32768, 32767).astype("<i2").tobytes()
        except InputError as error:
            if not count:
                raise
            audio.warnings.append(str(error))
    warnings = json.dumps(audio.warnings).encode()
    yield warnings + len(warnings).to_bytes(4, "little")


class _Settings(Fields):
    format: Literal["srt", "vtt"]
    duration: _Seconds
    max_line_width: int = SubtitleOptions.max_line_width
    max_line_count: int = SubtitleOptions.max_line_count


class _Line(Fields):
    text: str = Field(max_length=10_000)
    language: str = Field("", max_length=16)
    start: _Seconds
    end: _Seconds
    words: list[tuple[str, _Seconds, _Seconds]] = Field([], max_length=500)
    """As they were recognized. `text` may have been corrected since."""


@router.post("/captions/subtitles")
async def subtitles(request: Request) -> Response:
    """The body is JSON Lines: the settings, and then each line of the transcript."""
    return Response(await asyncio.to_thread(_subtitles, await request.body()), media_type="text/plain")


def _subtitles(body: bytes) -> str:
    first, *rows = body.split(b"\n", _MAX_LINES + 1)
    settings = _Settings.parse(loads(first))
    options = SubtitleOptions.from_values(settings.model_dump())
    lines, characters, words = [], 0, 0
    for row in rows:
        lines.append(line := _Line.parse(loads(row)))
        characters, words = characters + len(line.text), words + len(line.words)
        if len(rows) > _MAX_LINES or characters > _MAX_CHARACTERS or words > _MAX_WORDS:
            raise InputError("these captions are too long for one subtitle file; save them as text")
    segments = [
        Segment(text=text, start=line.start, end=line.end, confidence=1, language=line.language)
        for line in lines
        if (text := plain(line.text))
    ]
    timed = tuple(word for line in lines for word in _timed_words(line))
    transcript = Transcript(
        text="",
        language=None,
        duration=settings.duration,
        segments=tuple(segments),
        words=timed,
        stats=Stats(),
    )
    return format_subtitles(transcript, settings.format, options)


def _timed_words(line: _Line) -> Iterator[Word]:
    """Words that a correction left alone keep their times. New ones share the time of those replaced."""
    heard, written = [word for word, _, _ in line.words], plain(line.text).split()
    if "".join(heard) == "".join(written):  # also where a language has no spaces
        written = heard
    for tag, first, last, start, stop in difflib.SequenceMatcher(None, heard, written).get_opcodes():
        spans = [span for _, *span in line.words[first:last]]
        if tag != "equal":
            if not spans:  # An added word goes in the pause between its neighbours.
                before = line.words[first - 1][2] if first else line.start
                spans = [[before, line.words[first][1] if first < len(heard) else line.end]]
            spans = [*map(list, pairwise(np.linspace(spans[0][0], spans[-1][1], stop - start + 1).tolist()))]
        for word, (began, ended) in zip(written[start:stop], spans, strict=True):
            yield Word(word=word, start=began, end=ended, confidence=1)
