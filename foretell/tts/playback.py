"""Barge-in: from the seconds that a listener has played to the words that they heard."""

import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese are cut at any character.
_WORD = re.compile(rf"[{_UNSPACED}][^\w\s]*|[^\s{_UNSPACED}]+")


class _Sentence(NamedTuple):
    text: str
    seconds: float
    """Of the audio that was sent."""
    onsets: Sequence[float]
    complete: bool


class Playback:
    """The sentences that a stream has sent since it began, or since it was last interrupted."""

    def __init__(self, count_sounds: Callable[[str], int], speed: float) -> None:
        self._count_sounds, self._speed = count_sounds, speed
        self._sentences: list[_Sentence] = []

    def add(self, text: str, seconds: float, onsets: Sequence[float], complete: bool) -> None:
        """`onsets` are a `Recording`'s, and so are at the voice's own speed."""
        if seconds:
            self._sentences.append(_Sentence(text, seconds, array("f", onsets), complete))

    def interrupt(self, played: float | None) -> str | None:
        """The text up to the last word that was heard to its last sound. The count then starts again."""
        sentences, self._sentences, heard = self._sentences, [], []
        if played is None:
            return None
        for sentence in sentences:
            sounds = bisect_left(sentence.onsets, min(played, sentence.seconds) * self._speed)
            whole = sentence.complete and sounds == len(sentence.onsets)
            heard.append(sentence.text if whole else self._first_words(sentence.text, sounds))
            if (played := played - sentence.seconds) <= 0:
                break
        return " ".join(filter(None, heard))

    def _first_words(self, text: str, sounds: int) -> str:
        """Normalization joins and splits words, so each start of the text is measured as a text in itself."""
        starts = [text[: word.end()] for word in _WORD.finditer(text)]
        count = bisect_right(starts, sounds, key=self._count_sounds)
        return starts[count - 1] if count and self._count_sounds(starts[count - 1]) else ""
