"""Checking Parakeet's words against Whisper's.

Parakeet's words stand, with two exceptions. Whisper's fill in speech that Parakeet left out or took for
fillers, and replace words that it wrote in the wrong language.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from foretell.api.events import Word
from foretell.api.options import HotWord
from foretell.asr.segmenter import Utterance
from foretell.asr.two_pass.fillers import find_fillers, is_filler, may_be_false_start, without_fillers
from foretell.asr.two_pass.lexicon import Lexicon, has_foreign_script

_FINAL_SIGMA = "\u03c2"  # Parakeet has no token for it, so Greek always needs Whisper's spelling
_GREEK_VOWELS = "\u03ac-\u03b1\u03b5\u03b7\u03b9\u03bf\u03c5\u03c9-\u03ce"
_AFTER_LAST_VOWEL = re.compile(rf"(?<=[{_GREEK_VOWELS}])(?=\W*$)", re.IGNORECASE)
_MAX_SHIFT = 1.0  # seconds between the two models' times for one word
_MIN_GAP_SPEECH = 0.25  # seconds of speech with no word of Parakeet's
_MIN_SURPLUS = 0.6  # the share of a gap's letters that Parakeet's words beside it cannot account for
_MIN_CONFIDENCE, _FEW_WORDS = 0.5, 2  # Whisper must be sure of so few words, which it often makes up

# Text beyond doubt has this many words, this mean confidence, and this much over any three words in a row.
# Parakeet's text for read speech averages 0.98, and for languages that it lacks, under 0.7.
_SURE_WORDS, _SURE_CONFIDENCE, _SURE_PHRASE_CONFIDENCE = 4, 0.93, 0.65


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
        edits, flags = list[Difference](), find_fillers(self.parakeet, language, hot_words)
        for difference in self._differences:
            ours = [
                index for index in difference.parakeet if _letters(self.parakeet[index].word) not in exempt
            ]
            is_foreign = has_foreign_script(
                [self.parakeet[index] for index in ours], language
            ) or lexicon.is_foreign(
                [self.parakeet[index] for index in ours if not _is_name(self.parakeet, index)], language
            )
            is_wrong = difference.whisper and (is_foreign or self._is_misheard(difference, flags, language))
            edits += [difference] if is_wrong else self._gaps(difference)
            for j in () if difference.whisper else ours:
                flags[j] |= may_be_false_start(self.parakeet[j].word, language)
        for _, j in self._matches:
            flags[j] = False  # a filler that Whisper wrote too was meant, as when "Hmm." is a whole answer

        words = self._with_final_sigmas()
        for edit in reversed(edits):
            self._splice(words, edit)
            flags[edit.parakeet.start : edit.parakeet.stop] = [False] * len(edit.whisper)
        return Merged(without_fillers(words, flags), sum(len(edit.whisper) for edit in edits))

    @cached_property
    def _matches(self) -> list[tuple[int, int]]:
        """The positions of words that are spelled alike and come at about the same time."""
        whisper, parakeet = self.whisper, self.parakeet
        theirs = [_letters(word.word.replace(_FINAL_SIGMA, "")) for word in whisper]
        ours = [_letters(word.word) for word in parakeet]
        blocks = SequenceMatcher(None, theirs, ours, autojunk=False).get_matching_blocks()
        pairs = [(i + k, j + k) for i, j, size in blocks for k in range(size)]
        return [(i, j) for i, j in pairs if abs(_middle(whisper[i]) - _middle(parakeet[j])) <= _MAX_SHIFT]

    @cached_property
    def _differences(self) -> list[Difference]:
        ends = len(self.whisper), len(self.parakeet)
        return [
            Difference(range(i + 1, next_i), range(j + 1, next_j))
            for (i, j), (next_i, next_j) in pairwise([(-1, -1), *self._matches, ends])
            if next_i > i + 1 or next_j > j + 1
        ]

    def _with_final_sigmas(self) -> list[Word]:
        """Parakeet's words. Each gets a final sigma if Whisper's word in its place has one."""
        words, pairs = list(self.parakeet), list(self._matches)
        for theirs, ours in self._differences:
            pairs += zip(theirs, ours, strict=True) if len(theirs) == len(ours) else ()
        for i, j in pairs:
            if _FINAL_SIGMA in self.whisper[i].word:
                words[j] = replace(words[j], word=_AFTER_LAST_VOWEL.sub(_FINAL_SIGMA, words[j].word))
        return words

    def _is_misheard(self, difference: Difference, fillers: Sequence[bool], language: str) -> bool:
        """Whether Parakeet has only fillers where Whisper has words, which would be left out with them."""
        theirs, ours = [self.whisper[i] for i in difference.whisper], difference.parakeet
        if not ours or not all(fillers[j] for j in ours) or any(is_filler(w.word, language) for w in theirs):
            return False
        return len(ours) == len(self.parakeet) or min(word.confidence for word in theirs) >= _MIN_CONFIDENCE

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
        end = self.parakeet[place.stop].start if place.stop < len(self.parakeet) else math.inf
        return start, max(end, start)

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


def is_beyond_doubt(words: Sequence[Word], utterance: Utterance, language: str, lexicon: Lexicon) -> bool:
    """Whether Parakeet's text is confident, with no gap, false start or foreign word for `merge` to mend."""
    if sum(not is_filler(word.word, language) for word in words) < _SURE_WORDS or utterance.is_faint:
        return False
    confidences = np.array([word.confidence for word in words])
    least = np.convolve(confidences, np.ones(3) / 3, "valid").min()
    if confidences.mean() < _SURE_CONFIDENCE or least < _SURE_PHRASE_CONFIDENCE or language == "el":
        return False
    gaps = zip([-math.inf, *(w.end for w in words)], [*(w.start for w in words), math.inf], strict=True)
    return not (
        any(
            end > start and utterance.between(start, end).speech_seconds >= _MIN_GAP_SPEECH
            for start, end in gaps
        )
        or any(may_be_false_start(word.word, language) for word in words)
        or has_foreign_script(words, language)
        or lexicon.may_be_foreign([w for i, w in enumerate(words) if not _is_name(words, i)], language)
    )


def _is_name(words: Sequence[Word], index: int) -> bool:
    return index > 0 and words[index - 1].word[-1] not in ".?!" and words[index].word[:1].isupper()


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))


def _length(words: Iterable[Word]) -> int:
    """About how many letters the words take to say. A digit counts as a short word."""
    return sum(6 if character.isdigit() else 1 for word in words for character in _letters(word.word))


def _middle(word: Word) -> float:
    return (word.start + word.end) / 2
