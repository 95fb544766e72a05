"""The text of each `--format`: what the commands share, and that of transcripts."""

import dataclasses
import json
from collections.abc import Iterable
from typing import Literal

from foretell.api import interrupt
from foretell.api.events import Final, Segment, Transcript, join_segments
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
    """What to print for one input: `final` as each arrives, then `end`, `error` or `interrupted`."""

    def final(self, final: Final) -> str:
        return ""

    def end(self, transcript: Transcript) -> str:
        return ""

    def error(self, message: str) -> str:
        return ""

    def interrupted(self) -> str:
        """What makes the text so far valid. It is empty once the output has ended."""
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
        self._finals: list[Final] = []
        self._ended = False

    def final(self, final: Final) -> str:
        self._finals.append(final)
        text = ""
        for segment in final.segments if self._early else ():
            text += ", " if self._begun else f'{self._head}, "segments": ['
            text += json_line(dataclasses.asdict(segment)).rstrip()
            self._begun = True
        return text

    def end(self, transcript: Transcript) -> str:
        return self._rest(dataclasses.asdict(transcript))

    def error(self, message: str) -> str:
        """What was recognized before the fault is kept beside it."""
        segments = sorted((s for final in self._finals for s in final.segments), key=lambda s: s.start)
        words = sorted((w for final in self._finals for w in final.words), key=lambda w: w.start)
        kept = {
            "text": join_segments(segments),
            "segments": [*map(dataclasses.asdict, segments)],
            "words": [*map(dataclasses.asdict, words)],
        }
        return self._rest({**(kept if segments else {}), "error": message})

    def interrupted(self) -> str:
        return "" if self._ended else self.error(interrupt.MESSAGE)

    def _rest(self, fields: dict[str, object]) -> str:
        self._ended = True
        if not self._words:
            fields.pop("words", None)
        if self._begun:
            del fields["segments"]
        return f"{']' if self._begun else self._head}, {json_line(fields).removeprefix('{')}"


class _Subtitles(Output):
    def __init__(self, kind: Literal["srt", "vtt"], options: TranscribeOptions) -> None:
        self._cues = Cues(kind, tag_channels=options.split_channels)

    def final(self, final: Final) -> str:
        return self._cues.add(final.segments)

    def end(self, transcript: Transcript) -> str:
        return self._cues.add()

    def interrupted(self) -> str:
        return self._cues.add()


def create(
    kind: Format, name: str, options: TranscribeOptions, *, several: bool, live: bool = False
) -> Output:
    """With `several` inputs, lines of text start with their input's name, as grep's do."""
    if kind == "text":
        return _Text(name if several else None, options)
    return _Json(name, options, live) if kind == "json" else _Subtitles(kind, options)
