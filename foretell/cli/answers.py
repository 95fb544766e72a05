"""Answers about pictures as `foretell describe` writes them, and a video's answers as segments."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from foretell.api import interrupt
from foretell.api.events import Stats
from foretell.api.vision import Answer, Logprob
from foretell.cli.output import Output
from foretell.media.cues import SubtitleOptions, caption_cues


def answer_fields(answer: Answer) -> dict[str, Any]:
    """For JSON: the text, and the probabilities that were asked for."""

    def token(each: Logprob) -> dict[str, Any]:
        return {"token": each.token, "logprob": each.logprob}

    fields: dict[str, Any] = {"text": answer.text}
    if answer.choices:
        fields["choices"] = {choice.text: choice.probability for choice in answer.choices}
    if answer.logprobs:
        fields["logprobs"] = [token(each) | {"top": [*map(token, each.top)]} for each in answer.logprobs]
    return fields


def cut_short(answer: Answer) -> str:
    """Why the answer is not whole, or an empty string."""
    cut = f"was cut short after {answer.stats.tokens} tokens" if answer.finish == "length" else ""
    if answer.looped:
        return f"the answer kept repeating itself, and {cut or 'a value was cut short'}; see --no-stop-loops"
    return cut and f"the answer {cut}; see --max-tokens"


class Timeline:
    """Writes a video's answers. Equal ones in a row are one segment, which is written when it ends."""

    def __init__(self, output: Output, subtitles: SubtitleOptions, *, exact: bool) -> None:
        """Unless `exact`, answers are equal whatever their case, spacing and last full stop."""
        self._output, self._subtitles, self._exact = output, subtitles, exact
        self._segments: list[dict[str, Any]] = []
        self._text, self._stats = "", Stats()
        self._frames = 0
        """The answers in the last segment, or 0 once that has been written."""

    @interrupt.deferred()
    def add(self, answer: Answer, end: float) -> None:
        """The answer for the time from `answer.time` to `end`."""
        if self._frames and self._key(answer.text) != self._key(self._segments[-1]["text"]):
            self._flush()
        if not self._frames:
            self._segments.append({"start": answer.time, "end": end, **answer_fields(answer)})
            self._text = " ".join([self._text, *answer.text.split()]).strip()
        segment, self._frames = self._segments[-1], self._frames + 1
        segment["end"], self._stats = end, self._stats + answer.stats
        for choice in answer.choices:  # a running mean
            segment["choices"][choice.text] += (
                choice.probability - segment["choices"][choice.text]
            ) / self._frames
        if answer.finish == "length":
            segment["finish"] = answer.finish
        self._output.fields |= {"text": self._text, "segments": self._segments, "stats": asdict(self._stats)}

    @contextlib.contextmanager
    def flushed(self) -> Iterator[None]:
        """Write the last segment however the block ends."""
        with interrupt.finishing(self._flush):
            try:
                yield
            finally:
                self._flush()

    def _key(self, text: str) -> str:
        return text if self._exact else " ".join(text.casefold().split()).rstrip(".")

    @interrupt.deferred()
    def _flush(self) -> None:
        if self._frames:
            self._frames = 0
            start, end, text = (self._segments[-1][key] for key in ("start", "end", "text"))
            self._output.write_text(f"[{_clock(start)} - {_clock(end)}] {' '.join(text.split())}\n")
            self._output.write_cues(caption_cues(text, start, end, self._subtitles))


def _clock(seconds: float) -> str:
    minutes, tenths = divmod(round(seconds * 10), 600)
    return f"{minutes}:{tenths / 10:04.1f}"
