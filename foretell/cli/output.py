"""The text of each `--format`: what the commands share, and that of transcripts."""

import dataclasses
import json
from collections.abc import Iterable
from typing import Literal

from foretell.api.events import Final, Segment, Transcript
from foretell.api.options import TranscribeOptions
from foretell.cli.terminal import escape_json, plain

Format = Literal["text", "json", "srt", "vtt"]


def json_line(fields: dict[str, object]) -> str:
    return escape_json(json.dumps(fields, ensure_ascii=False)) + "\n"


class Cues:
    """A subtitle file's text. Its header waits for the first call, so an input that fails prints nothing."""

    def __init__(self, kind: Literal["srt", "vtt"], *, tag_channels: bool = False) -> None:
        from foretell.media.subtitles import SubtitleWriter

        self._writer = SubtitleWriter(kind, tag_channels=tag_channels)
        self._header = self._writer.header()

    def add(self, segments: Iterable[Segment] = ()) -> str:
        header, self._header = self._header, ""
        return header + "".join(map(self._writer.cue, segments))


class Output:
    """What to print for one input: `final` as each arrives, then `end` or `error`."""

    def final(self, final: Final) -> str:
        return ""

    def end(self, transcript: Transcript) -> str:
        return ""

    def error(self, message: str) -> str:
        return ""


class _Text(Output):
    def __init__(self, label: str | None, options: TranscribeOptions) -> None:
        self._prefix = "" if label is None else f"{label}: "
        self._tag_channels = options.split_channels

    def final(self, final: Final) -> str:
        tag = f"[Channel {final.channel}] " if self._tag_channels else ""
        return plain(self._prefix + tag + final.text) + "\n"


class _Json(Output):
    """One line. Its segments are written as they arrive, unless channels must first be put in order."""

    def __init__(self, name: str, options: TranscribeOptions, live: bool) -> None:
        self._head = json_line({"file": name}).removesuffix("}\n")
        self._words, self._early, self._begun = options.words, live or not options.split_channels, False

    def final(self, final: Final) -> str:
        text = ""
        for segment in final.segments if self._early else ():
            text += ", " if self._begun else f'{self._head}, "segments": ['
            text += json_line(dataclasses.asdict(segment)).rstrip()
            self._begun = True
        return text

    def end(self, transcript: Transcript) -> str:
        fields = dataclasses.asdict(transcript)
        if not self._words:
            del fields["words"]
        if self._begun:
            del fields["segments"]
        return self._rest(fields)

    def error(self, message: str) -> str:
        return self._rest({"error": message})

    def _rest(self, fields: dict[str, object]) -> str:
        return f"{']' if self._begun else self._head}, {json_line(fields).removeprefix('{')}"


class _Subtitles(Output):
    def __init__(self, kind: Literal["srt", "vtt"], options: TranscribeOptions) -> None:
        self._cues = Cues(kind, tag_channels=options.split_channels)

    def final(self, final: Final) -> str:
        return self._cues.add(final.segments)

    def end(self, transcript: Transcript) -> str:
        return self._cues.add()


def create(
    kind: Format, name: str, options: TranscribeOptions, *, several: bool, live: bool = False
) -> Output:
    """With `several` inputs, lines of text start with their input's name, as grep's do."""
    if kind == "text":
        return _Text(name if several else None, options)
    return _Json(name, options, live) if kind == "json" else _Subtitles(kind, options)
