"""SRT and WebVTT, one cue at a time."""

import html
import re
import unicodedata
from typing import Literal

from foretell.api.errors import OptionError
from foretell.api.events import Segment

COLUMNS = 42

_CLOSING = frozenset("、。，．！？：；）」』】》〉ー…,.!?:;)")  # noqa: RUF001
"""A line does not start with these."""
_OPENING = frozenset("（「『【《〈(")  # noqa: RUF001
_DIRECTION_OVERRIDES = re.compile("[\u202a-\u202e\u2066-\u2069]")
_SRT_LOOKALIKES = str.maketrans("<>{}\\", "\u2039\u203a\uff5b\uff5d\u29f5")
"""SRT has no escapes, and players act on HTML tags, `{\\an8}` and `\\N`. This also disarms `-->`."""
_ENTITY = re.compile(r"&(?=#?\w+;)")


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

    def cue(self, segment: Segment) -> str:
        """The segment as one cue, or nothing if it has no text."""
        text = _plain(segment.text)
        if not text:
            return ""
        start = max(round(segment.start * 1000), 0)
        end = max(round(segment.end * 1000), start + 1)
        name = f"Channel {segment.channel}"
        if self._kind == "vtt":
            voice = f"<v {name}>" if self._tag_channels else ""
            body = html.escape("\n".join(_wrap(text)), quote=False)
            return f"{_time(start, '.')} --> {_time(end, '.')}\n{voice}{body}\n\n"
        self._count += 1
        text = _ENTITY.sub("\uff06", text.translate(_SRT_LOOKALIKES))
        body = "\n".join(_wrap(f"[{name}] {text}" if self._tag_channels else text))
        return f"{self._count}\n{_time(start, ',')} --> {_time(end, ',')}\n{body}\n\n"


def _time(milliseconds: int, point: str) -> str:
    seconds, milliseconds = divmod(milliseconds, 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{point}{milliseconds:03}"


def _plain(text: str) -> str:
    """One line, without control characters or surrogates. Joiners stay: Persian and emoji need them."""
    text = _DIRECTION_OVERRIDES.sub("", text)
    kept = (c for c in text if c.isspace() or unicodedata.category(c) not in ("Cc", "Cs"))
    return " ".join("".join(kept).split())


def _width(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def _wrap(text: str) -> list[str]:
    """Unlike `textwrap`, this counts wide characters twice and breaks between them."""
    lines = []
    while (end := _line_end(text)) < len(text):
        lines.append(text[:end])
        text = text[end:].lstrip()
    return [*lines, text]


def _line_end(text: str) -> int:
    columns = last_break = 0
    for at, character in enumerate(text):
        if at and _may_break(text[at - 1], character):
            last_break = at
        columns += _width(character)
        if columns > COLUMNS and not unicodedata.category(character).startswith("M"):
            return last_break or at
    return len(text)


def _may_break(before: str, after: str) -> bool:
    if " " in (before, after):
        return after == " "
    if after in _CLOSING or before in _OPENING or not _width(after):
        return False
    # Korean is wide, but has spaces to break at.
    return any(_width(c) == 2 and not "\uac00" <= c <= "\ud7a3" for c in (before, after))
