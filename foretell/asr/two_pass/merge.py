"""Checking Parakeet's words against Whisper's.

Parakeet's words stand, with two exceptions. Whisper's fill in speech that Parakeet left out, and replace
words that it wrote in the wrong language.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from foretell.api.events import Word
from foretell.api.options import HotWord
from foretell.asr.segmenter import Utterance
from foretell.asr.two_pass.fillers import is_filler, without_fillers
from foretell.asr.two_pass.lexicon import Lexicon, has_foreign_script

_MAX_SHIFT = 1.0  # seconds between the two models' times for one word
_MIN_GAP_SPEECH = 0.25  # seconds of speech with no word of Parakeet's
_MIN_SURPLUS = 0.6  # the share of a gap's letters that Parakeet's words beside it cannot account for
_MIN_CONFIDENCE, _FEW_WORDS = 0.5, 2  # Whisper must be sure of so few words, which it often makes up


class Difference(NamedTuple):
    """A stretch between words that both models wrote: the positions of each model's words in it."""

    whisper: range
    parakeet: range


class Merged(NamedTuple):
    words: list[Word]
    from_whisper: int
    """How many of them are Whisper's."""


@dataclass(frozen=True)
class Comparison:
    """Both models' words for one utterance."""

    whisper: Sequence[Word]
    parakeet: Sequence[Word]
    utterance: Utterance

    def missed(self) -> list[Utterance]:
        """The parts of the utterance in which only Whisper found words."""
        gaps = (gap for difference in self._differences for gap in self._gaps(difference))
        return [self.utterance.between(*self._span(gap.parakeet)) for gap in gaps]

    def merge(self, language: str, lexicon: Lexicon, hot_words: Sequence[HotWord] = ()) -> Merged:
        """Names and hot words may be in any language."""
        exempt = {_letters(part) for word in hot_words for part in word.text.split()}
        edits, fillers = list[Difference](), set[int]()
        for difference in self._differences:
            ours = [
                index for index in difference.parakeet if _letters(self.parakeet[index].word) not in exempt
            ]
            is_foreign = has_foreign_script(
                [self.parakeet[index] for index in ours], language
            ) or lexicon.is_foreign(
                [self.parakeet[index] for index in ours if not self._is_name(index)], language
            )
            edits += [difference] if is_foreign and difference.whisper else self._gaps(difference)
            # A filler that Whisper wrote too was meant, as when "Hmm." is a whole answer.
            fillers |= {index for index in ours if is_filler(self.parakeet[index].word, language)}

        words, flags = list(self.parakeet), [index in fillers for index in range(len(self.parakeet))]
        for edit in reversed(edits):
            self._splice(words, edit)
            flags[edit.parakeet.start : edit.parakeet.stop] = [False] * len(edit.whisper)
        return Merged(without_fillers(words, flags), sum(len(edit.whisper) for edit in edits))

    @cached_property
    def _differences(self) -> list[Difference]:
        """Two words match if they are spelled alike and come at about the same time."""
        whisper, parakeet = self.whisper, self.parakeet
        theirs, ours = ([_letters(word.word) for word in words] for words in (whisper, parakeet))
        blocks = SequenceMatcher(None, theirs, ours, autojunk=False).get_matching_blocks()
        pairs = [(i + k, j + k) for i, j, size in blocks for k in range(size)]
        anchors = [(i, j) for i, j in pairs if abs(_middle(whisper[i]) - _middle(parakeet[j])) <= _MAX_SHIFT]
        return [
            Difference(range(i + 1, next_i), range(j + 1, next_j))
            for (i, j), (next_i, next_j) in pairwise([(-1, -1), *anchors, (len(whisper), len(parakeet))])
            if next_i > i + 1 or next_j > j + 1
        ]

    def _gaps(self, difference: Difference) -> Iterator[Difference]:
        """Speech within a difference that Parakeet left out, and did not just spell in fewer words."""
        whisper, (theirs, ours) = self.whisper, difference
        surplus = _length(whisper[i] for i in theirs) - _length(self.parakeet[j] for j in ours)
        for place in (range(j, j) for j in range(ours.start, ours.stop + 1)):
            start, end = self._span(place)
            inside = [i for i in theirs if not ours or start <= _middle(whisper[i]) < end]
            if not inside or surplus < _MIN_SURPLUS * _length(whisper[i] for i in inside):
                continue
            is_sure = (
                len(inside) > _FEW_WORDS or min(whisper[i].confidence for i in inside) >= _MIN_CONFIDENCE
            )
            has_speech = self.utterance.between(start, end).speech_seconds >= _MIN_GAP_SPEECH
            if not self.parakeet or (is_sure and has_speech):
                yield Difference(range(inside[0], inside[-1] + 1), place)

    def _span(self, place: range) -> tuple[float, float]:
        """The time between Parakeet's words on either side of these."""
        start = self.parakeet[place.start - 1].end if place.start else -math.inf
        return start, max(self.parakeet[place.stop].start, start) if place.stop < len(
            self.parakeet
        ) else math.inf

    def _is_name(self, index: int) -> bool:
        inside_sentence = index > 0 and self.parakeet[index - 1].word[-1] not in ".?!"
        return inside_sentence and self.parakeet[index].word[:1].isupper()

    def _splice(self, words: list[Word], edit: Difference) -> None:
        """Put Whisper's words in. A neighbour that it wrote too takes its case and punctuation."""
        (theirs, ours), (start, end) = edit, self._span(edit.parakeet)
        for i, j in ((theirs.start - 1, ours.start - 1), (theirs.stop, ours.stop)):
            exists = 0 <= i < len(self.whisper) and 0 <= j < len(words)
            if exists and _letters(self.whisper[i].word) == _letters(words[j].word):
                words[j] = replace(words[j], word=self.whisper[i].word)
        words[ours.start : ours.stop] = [
            replace(word, start=min(max(word.start, start), end), end=min(max(word.end, start), end))
            for word in self.whisper[theirs.start : theirs.stop]
        ]


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))


def _length(words: Iterable[Word]) -> int:
    """About how many letters the words take to say. A digit counts as a short word."""
    return sum(6 if character.isdigit() else 1 for word in words for character in _letters(word.word))


def _middle(word: Word) -> float:
    return (word.start + word.end) / 2
