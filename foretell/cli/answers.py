"""The text of each `--format`, for answers about pictures and captions of video."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

from foretell.api import interrupt
from foretell.api.events import Segment, Stats
from foretell.api.vision import Answer
from foretell.cli.output import Cues, Format, json_line
from foretell.cli.terminal import plain


class Output:
    """What to print for one input: each `delta` and the `answer`, or each `caption`; and then `end`."""

    def delta(self, text: str) -> str:
        return ""

    def answer(self, answer: Answer) -> str:
        return ""

    def caption(self, answer: Answer, end: float) -> str:
        return ""

    def end(self, error: str | None = None) -> str:
        return ""

    def interrupted(self) -> str:
        """What makes the text so far valid. It is empty once the output has ended."""
        return self.end()


class _Text(Output):
    def __init__(self, label: str | None) -> None:
        self._prefix = "" if label is None else plain(f"{label}: ")
        self._in_line = self._written = False

    def delta(self, text: str) -> str:
        shown: list[str] = []
        for character in text:
            shown += (
                "" if self._in_line else self._prefix,
                character if character == "\n" else plain(character),
            )
            self._in_line, self._written = character != "\n", True
        return "".join(shown)

    def answer(self, answer: Answer) -> str:
        """Even an empty answer has its line."""
        return "" if self._written else self.delta("\n")

    def caption(self, answer: Answer, end: float) -> str:
        return self.delta(f"[{_clock(answer.time)} - {_clock(end)}] {_one_line(answer.text)}\n")

    def end(self, error: str | None = None) -> str:
        return self.delta("\n") if self._in_line else ""


class _Json(Output):
    def __init__(self, names: Sequence[str]) -> None:
        self._fields: dict[str, object] = {"file": names[0]} if len(names) == 1 else {"files": names}
        self._captions: list[tuple[Answer, float]] = []
        self._deltas: list[str] = []
        self._ended = False

    def delta(self, text: str) -> str:
        self._deltas.append(text)
        return ""

    def interrupted(self) -> str:
        return "" if self._ended else self.end(interrupt.MESSAGE)

    def answer(self, answer: Answer) -> str:
        self._fields |= {
            "text": answer.text,
            "finish": answer.finish,
            "stats": dataclasses.asdict(answer.stats),
        }
        return ""

    def caption(self, answer: Answer, end: float) -> str:
        self._captions.append((answer, end))
        return ""

    def end(self, error: str | None = None) -> str:
        self._ended = True
        if self._deltas:
            self._fields.setdefault("text", "".join(self._deltas))
        if self._captions:
            answers = [answer for answer, _ in self._captions]
            self._fields |= {
                "text": _one_line(" ".join(answer.text for answer in answers)),
                "segments": [{"start": a.time, "end": end, "text": a.text} for a, end in self._captions],
                "stats": dataclasses.asdict(sum((answer.stats for answer in answers), Stats())),
            }
        return json_line(self._fields if error is None else {**self._fields, "error": error})


class _Subtitles(Output):
    def __init__(self, kind: Literal["srt", "vtt"]) -> None:
        self._cues = Cues(kind)

    def caption(self, answer: Answer, end: float) -> str:
        return self._cues.add(
            [Segment(text=answer.text, start=answer.time, end=end, confidence=1, language="")]
        )

    def interrupted(self) -> str:
        return self._cues.add()


def create(kind: Format, names: Sequence[str], *, several: bool) -> Output:
    """`names` are those of one question's files. With `several` inputs, lines of text start with the name."""
    if kind == "text":
        return _Text(names[0] if several else None)
    return _Json(names) if kind == "json" else _Subtitles(kind)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _clock(seconds: float) -> str:
    minutes, tenths = divmod(round(seconds * 10), 600)
    return f"{minutes}:{tenths / 10:04.1f}"
