"""Hot words: each clip is given its own rare words, hidden among others that it does not hold."""

import random
from collections import Counter
from collections.abc import Sequence

import jiwer

from benchmarks import intervals
from benchmarks.asr.corpus import Clip, normalize
from foretell import HotWord

_COMMON, _LISTED = 5_000, 100


class RareWords:
    def __init__(self, clips: Sequence[Clip], training: Sequence[Clip]) -> None:
        """A word is rare if it is not among the commonest of the training transcripts."""
        counts = Counter(word for clip in training for word in clip.text.lower().split())
        self._clips, common = clips, {word for word, _ in counts.most_common(_COMMON)}
        # Only words that the normalizer leaves alone, so that the list and the scoring agree.
        self._rare = {
            word
            for clip in clips
            for word in normalize(clip.text).split()
            if word not in common and word.isascii() and word.isalpha() and word in clip.text.lower()
        }
        self._others = sorted(word for word in counts.keys() - common if word.isalpha())

    def hot_words(self, clip: Clip) -> tuple[HotWord, ...]:
        own = sorted(self._rare.intersection(normalize(clip.text).split()))
        others = random.Random(clip.path.name).sample(self._others, _LISTED - len(own))
        return tuple(map(HotWord, own + others))

    def count(self, texts: Sequence[str]) -> tuple[intervals.Counts, intervals.Counts]:
        """Rare words missed, and all other errors, insertions of listed words among them."""
        missed, others = [], []
        for clip, text in zip(self._clips, texts, strict=True):
            result = jiwer.process_words(normalize(clip.text), normalize(text))
            rare = [word in self._rare for word in result.references[0]]
            spans = [(c.ref_start_idx, c.ref_end_idx) for c in result.alignments[0] if c.type != "equal"]
            wrong = sum(sum(rare[first:last]) for first, last in spans)
            missed.append((wrong, sum(rare)))
            errors = result.substitutions + result.deletions + result.insertions
            others.append((errors - wrong, len(rare) - sum(rare)))
        return missed, others

    def report(self, without: Sequence[str], with_list: Sequence[str]) -> None:
        (missed, others), (still, others_after) = self.count(without), self.count(with_list)
        before, after = (sum(wrong for wrong, _ in counts) for counts in (missed, still))
        print(
            f"    of {sum(total for _, total in missed)} rare words, missed {before} then {after}: "
            f"{intervals.change(still, missed)}%; "
            f"other errors {intervals.difference(others_after, others)} points"
        )
