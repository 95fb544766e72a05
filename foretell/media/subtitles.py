"""SRT and WebVTT, one cue at a time or for a whole transcript."""

import html
import unicodedata
from typing import Literal

from foretell.api.errors import OptionError
from foretell.api.events import Transcript
from foretell.media.cues import Cue, CueBuilder, SubtitleOptions, channel_tag
from foretell.media.lines import escape_srt

_RIGHT_TO_LEFT_MARK = "\u200f"


def format_subtitles(
    transcript: Transcript, kind: Literal["srt", "vtt"], options: SubtitleOptions = SubtitleOptions()
) -> str:
    """A whole subtitle file. Transcribe with `words=True`, or times within a segment are only estimated."""
    channels = sorted({segment.channel for segment in transcript.segments})
    split = any(channels)
    writer = SubtitleWriter(kind, tag_channels=split)
    builder = CueBuilder(options, channels=channels[-1] + 1 if split else None)
    for channel in channels:
        segments = [segment for segment in transcript.segments if segment.channel == channel]
        builder.add_speech(segments, [word for word in transcript.words if word.channel == channel])
    return writer.header() + "".join(map(writer.cue, builder.flush(transcript.duration)))


class SubtitleWriter:
    """Write `header()` and then each `cue()`, in order and as they are: they hold their own line ends."""

    def __init__(self, kind: Literal["srt", "vtt"], *, tag_channels: bool = False) -> None:
        if kind not in ("srt", "vtt"):
            raise OptionError(f"subtitles must be srt or vtt, not {kind!r}")
        self._kind = kind
        self._tag_channels = tag_channels
        self._count = 0

    def header(self) -> str:
        return "WEBVTT\n\n" if self._kind == "vtt" else ""

    def cue(self, cue: Cue) -> str:
        texts = {channel: "\n".join(_mark_direction(lines)) for channel, lines in cue.lines.items()}
        if self._kind == "vtt":
            voice = "<v Channel {}>" if self._tag_channels else ""
            ending = "</v>" if len(texts) > 1 else ""  # A cue's only voice needs none.
            parts = [voice.format(c) + html.escape(text, quote=False) + ending for c, text in texts.items()]
            return "\n".join([f"{_time(cue.start, '.')} --> {_time(cue.end, '.')}", *parts, "\n"])
        self._count += 1
        parts = [channel_tag(c) * self._tag_channels + escape_srt(text) for c, text in texts.items()]
        return "\n".join([f"{self._count}\n{_time(cue.start, ',')} --> {_time(cue.end, ',')}", *parts, "\n"])


def _time(milliseconds: int, point: str) -> str:
    seconds, milliseconds = divmod(milliseconds, 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{point}{milliseconds:03}"


def _mark_direction(lines: list[str]) -> list[str]:
    """In right-to-left text, players put punctuation or a Latin word at a line's edge on the wrong side.

    An invisible right-to-left mark at that edge prevents it.
    """

    def mark(character: str) -> str:
        return "" if unicodedata.bidirectional(character) in ("R", "AL", "NSM") else _RIGHT_TO_LEFT_MARK

    directions = [unicodedata.bidirectional(character) for line in lines for character in line]
    if directions.count("R") + directions.count("AL") <= directions.count("L"):
        return lines
    return [mark(line[0]) + line + mark(line[-1]) for line in lines]
