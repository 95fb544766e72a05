"""Grouping timed words into segments the size of a subtitle."""

import re
from collections.abc import Iterator, Sequence

from foretell.api.events import Word

_MAX_SECONDS, _MAX_CHARACTERS, _MAX_PAUSE = 7.0, 84, 1.0
_SENTENCE_END = re.compile(r"[.?!…。؟।\uff01\uff1f][\"'”»」)]*$")
_CLAUSE_END = re.compile(r"[,;:、،\uff0c\uff1b]$")
_ABBREVIATION = re.compile(r"\s*(?:[A-HJ-Z]|Mr|Mrs|Ms|Dr|St|Prof|(?:\w\.)+\w)\.")


def split_segments(words: Sequence[Word]) -> list[tuple[int, int]]:
    """Each segment's words, as `[first, last)`."""
    return [part for sentence in _sentences(words) for part in _shorten(words, *sentence)]


def _sentences(words: Sequence[Word]) -> Iterator[tuple[int, int]]:
    first = 0
    for last, word in enumerate(words, 1):
        stop = _SENTENCE_END.search(word.word) and not _ABBREVIATION.fullmatch(word.word)
        if last == len(words) or stop or words[last].start - word.end >= _MAX_PAUSE:
            yield first, last
            first = last


def _shorten(words: Sequence[Word], first: int, last: int) -> list[tuple[int, int]]:
    """Halve a long sentence, at a comma or a pause if one is near the middle."""
    characters = sum(len(word.word) + 1 for word in words[first:last]) - 1
    short = characters <= _MAX_CHARACTERS and words[last - 1].end - words[first].start <= _MAX_SECONDS
    if short or last - first == 1:
        return [(first, last)]

    def cut_score(cut: int) -> float:
        pause = min(words[cut].start - words[cut - 1].end, 0.3)
        balance = min(cut - first, last - cut) / (last - first)
        return balance + pause / 2 + (0.2 if _CLAUSE_END.search(words[cut - 1].word) else 0)

    cut = max(range(first + 1, last), key=cut_score)
    return _shorten(words, first, cut) + _shorten(words, cut, last)
