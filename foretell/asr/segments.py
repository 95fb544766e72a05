"""Grouping timed words into segments: sentences, or the clauses of a long one."""

from collections.abc import Iterator, Sequence

from foretell.api.events import Word
from foretell.media.phrases import ends_clause, ends_sentence

_MAX_SECONDS, _MAX_CHARACTERS, _MAX_PAUSE = 7.0, 84, 1.0


def split_segments(words: Sequence[Word]) -> list[tuple[int, int]]:
    """Each segment's words, as `[first, last)`."""
    return [part for sentence in _sentences(words) for part in _shorten(words, *sentence)]


def _sentences(words: Sequence[Word]) -> Iterator[tuple[int, int]]:
    first = 0
    for last, word in enumerate(words, 1):
        if last == len(words) or ends_sentence(word.word) or words[last].start - word.end >= _MAX_PAUSE:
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
        return balance + pause / 2 + (0.2 if ends_clause(words[cut - 1].word) else 0)

    cut = max(range(first + 1, last), key=cut_score)
    return _shorten(words, first, cut) + _shorten(words, cut, last)
