"""A talk in tones, spoken into the page at any pace, and the check of the subtitles that come out."""

import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.page import tones
from benchmarks.page.browsers import Page

MICROPHONE = Path(__file__).with_name("microphone.js").read_text().rstrip().removesuffix(";")
"""One of a tab's `scripts`."""

_CUE = re.compile(r"(\d+):(\d\d):(\d\d[,.]\d+) --> (\d+):(\d\d):(\d\d[,.]\d+)\n(.*?)\n\n", re.DOTALL)


class Cue(NamedTuple):
    start: float
    end: float
    text: str


def read_cues(subtitles: bytes) -> list[Cue]:
    def seconds(*parts: str) -> float:
        return sum(
            float(part.replace(",", ".")) * unit for part, unit in zip(parts, (3600, 60, 1), strict=True)
        )

    return [Cue(seconds(*m[:3]), seconds(*m[3:6]), m[6]) for m in _CUE.findall(subtitles.decode())]


class Talk:
    def __init__(self, page: Page, words: Sequence[tuple[str, float]]) -> None:
        """The page's tab must have the `MICROPHONE`. `words` are as `tones.script` gives them."""
        self.page, self.words, self.now, self.origin = page, words, 0.0, 1000 * time.time()
        self.end = round(words[-1][1] + tones.WORD_SECONDS + 1, 1)

    def tones_until(self, until: float) -> list[tuple[int, float, float]]:
        spans = ((tones.pitch(word), start, start + tones.WORD_SECONDS) for word, start in self.words)
        return [span for span in spans if span[2] > self.now and span[1] < until]

    def speak(self, until: float | None = None) -> None:
        """The microphone hears the talk up to this time, all at once."""
        until = until or self.end
        self.page.wait(lambda: self.page.js("return microphone.isOn()"))
        self.page.js("microphone.hear(...arguments)", self.tones_until(until), self.origin, self.now, until)
        self.now = until

    def errors(self, cues: Sequence[Cue]) -> list[float]:
        """Seconds from each cue's start to its first word. The cues must hold each word once, in order."""
        written = [cue.text.replace(".", "").split() for cue in cues]
        said = [word for word, _ in self.words]
        assert [word for words in written for word in words] == said, (written[:50], said[:50])
        errors, first = [], 0
        for cue, words in zip(cues, written, strict=True):
            errors.append(abs(cue.start - self.words[first][1]))
            first += len(words)
        return errors
