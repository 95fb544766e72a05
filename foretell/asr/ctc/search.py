"""From each frame's label probabilities to labels: greedy decoding and prefix beam search."""

import math
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from foretell.asr.hot_words import ContextGraph, Match

_MIN_LABEL_LOGPROB = -12.0  # a label below this in a frame is tried only if it continues a hot word
_PRUNE_MARGIN = 25.0  # a prefix this many nats behind the best is dropped
_FRAMES_PER_YIELD = 100


class Hypothesis(NamedTuple):
    labels: list[int]
    score: float
    """Its log-probability over all alignments, plus the bonuses for hot words."""


def collapse(path: Iterable[int], blank: int, previous: int) -> list[int]:
    """CTC's rule: merge repeats, then remove blanks.

    `previous` is the label of the frame before the path. With it, a label that lasts across the edge between
    two blocks is written once.
    """
    labels = []
    for label in path:
        if label not in (previous, blank):
            labels.append(label)
        previous = label
    return labels


@dataclass(eq=False, slots=True)
class _Prefix:
    """A node in the trie of label sequences."""

    parent: "_Prefix | None"
    label: int
    match: Match
    bonus: float
    children: dict[int, "_Prefix"] = field(default_factory=dict)

    def labels(self) -> list[int]:
        labels, prefix = [], self
        while prefix.parent is not None:
            labels.append(prefix.label)
            prefix = prefix.parent
        return labels[::-1]


def prefix_beam_search(
    logprobs: np.ndarray, beam_size: int, blank: int, space: int, hot_words: ContextGraph
) -> Generator[None, None, list[Hypothesis]]:
    """The best texts, best first. Texts that differ only in leading, trailing or double spaces are one."""

    def extend(prefix: _Prefix, label: int) -> _Prefix:
        if label == space == prefix.label:
            return prefix
        if label not in prefix.children:
            match, change = hot_words.step(prefix.match, label) if hot_words else ((), 0.0)
            prefix.children[label] = _Prefix(prefix, label, match, prefix.bonus + change)
        return prefix.children[label]

    # For each prefix, [p_blank, p_non_blank]: the probability of its paths that end in a blank, and in its
    # last label. They are divided by exp(log_scale) to avoid underflow.
    root = _Prefix(None, space, *hot_words.step((), space))
    beam, log_scale = {root: [1.0, 0.0]}, 0.0
    for time, frame in enumerate(np.exp(logprobs.astype(np.float64))):
        likely = {x for x in np.flatnonzero(frame > math.exp(_MIN_LABEL_LOGPROB)).tolist() if x != blank}
        probs, next_beam = frame.tolist(), dict[_Prefix, list[float]]()
        for prefix, (p_blank, p_non_blank) in beam.items():
            unchanged = next_beam.setdefault(prefix, [0.0, 0.0])
            unchanged[0] += (p_blank + p_non_blank) * probs[blank]
            unchanged[1] += p_non_blank * probs[prefix.label]
            in_phrase = len(prefix.match) > 1  # more than the space before a hot word
            for label in likely | hot_words.continuations(prefix.match) if in_phrase else likely:
                prob = (p_blank if label == prefix.label else p_blank + p_non_blank) * probs[label]
                next_beam.setdefault(extend(prefix, label), [0.0, 0.0])[1] += prob
        scores = {p: math.log(total) + p.bonus for p, (a, b) in next_beam.items() if (total := a + b)}
        kept = sorted(scores, key=scores.__getitem__, reverse=True)[:beam_size]
        # Partial bonuses may all be taken back, so the prefix that is best without them always stays.
        unbiased = max(scores, key=lambda p: scores[p] - hot_words.partial_bonus(p.match))
        threshold = scores[unbiased] - hot_words.partial_bonus(unbiased.match) - _PRUNE_MARGIN
        scale = sum(next_beam[unbiased])
        beam = {p: [x / scale for x in next_beam[p]] for p in (*kept, unbiased) if scores[p] >= threshold}
        log_scale += math.log(scale)
        if (time + 1) % _FRAMES_PER_YIELD == 0:
            yield

    totals: dict[_Prefix, float] = {}
    for prefix, pair in beam.items():
        closed = extend(prefix, space)
        totals[closed] = totals.get(closed, 0.0) + sum(pair)
    hypotheses = [
        Hypothesis(p.labels()[:-1], math.log(total) + log_scale + p.bonus - hot_words.partial_bonus(p.match))
        for p, total in totals.items()
    ]
    return sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)[:beam_size]
