"""From each frame's label probabilities to labels: the greedy path, prefix beam search and alignment."""

import math
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from foretell.asr.hot_words import Boost, State

_UNLIKELY = -12.0  # a label below this in a frame is tried only to go on with a hot word
_MARGIN = 25.0  # a prefix this far behind the best is dropped
_SLICE = 100  # frames between pauses


class Hypothesis(NamedTuple):
    labels: list[int]
    score: float
    """Its log-probability over all alignments, with any bonus for hot words."""


def collapse(path: Iterable[int], blank: int, before: int) -> list[int]:
    """The labels that a path adds after a frame of `before`.

    Passing a block's last frame on to the next block repairs the edge: a label that lasts across it would
    otherwise be written twice.
    """
    labels = []
    for label in path:
        if label not in (before, blank):
            labels.append(label)
        before = label
    return labels


@dataclass(eq=False, slots=True)
class _Prefix:
    parent: "_Prefix | None"
    label: int
    state: State
    bonus: float
    children: dict[int, "_Prefix"] = field(default_factory=dict)

    def labels(self) -> list[int]:
        labels, prefix = [], self
        while prefix.parent is not None:
            labels.append(prefix.label)
            prefix = prefix.parent
        return labels[::-1]


def beam_search(
    logprobs: np.ndarray, width: int, blank: int, space: int, boost: Boost
) -> Generator[None, None, list[Hypothesis]]:
    """The best texts, best first. Spaces at the ends or in a row spell one text, and count as one."""

    def extend(prefix: _Prefix, label: int) -> _Prefix:
        if label == space == prefix.label:
            return prefix
        if label not in prefix.children:
            state, change = boost.step(prefix.state, label) if boost else ((), 0.0)
            prefix.children[label] = _Prefix(prefix, label, state, prefix.bonus + change)
        return prefix.children[label]

    # Each prefix's probability with a blank last and with its own label last, over that of the best prefix.
    root = _Prefix(None, space, *boost.step((), space))
    beam, scale = {root: [1.0, 0.0]}, 0.0
    for time, frame in enumerate(np.exp(logprobs.astype(np.float64))):
        likely = {label for label in np.flatnonzero(frame > math.exp(_UNLIKELY)).tolist() if label != blank}
        chances, after = frame.tolist(), dict[_Prefix, list[float]]()
        for prefix, (ended, open_) in beam.items():
            own = after.setdefault(prefix, [0.0, 0.0])
            own[0] += (ended + open_) * chances[blank]
            own[1] += open_ * chances[prefix.label]
            begun = len(prefix.state) > 1  # more than the space before a phrase
            for label in likely | boost.continuations(prefix.state) if begun else likely:
                chance = (ended if label == prefix.label else ended + open_) * chances[label]
                after.setdefault(extend(prefix, label), [0.0, 0.0])[1] += chance
        scores = {p: math.log(total) + p.bonus for p, pair in after.items() if (total := pair[0] + pair[1])}
        kept = sorted(scores, key=scores.__getitem__, reverse=True)[:width]
        # Advances for hot words may all be paid back, so the prefix that is best without them always stays.
        kept.append(max(scores, key=lambda p: scores[p] - boost.advance(p.state)))
        floor, best = scores[kept[-1]] - boost.advance(kept[-1].state) - _MARGIN, sum(after[kept[-1]])
        beam = {p: [after[p][0] / best, after[p][1] / best] for p in kept if scores[p] >= floor}
        scale += math.log(best)
        if time % _SLICE == _SLICE - 1:
            yield

    totals: dict[_Prefix, float] = {}
    for prefix, pair in beam.items():
        closed = extend(prefix, space)
        totals[closed] = totals.get(closed, 0.0) + sum(pair)
    found = [
        Hypothesis(p.labels()[:-1], math.log(total) + scale + p.bonus - boost.advance(p.state))
        for p, total in totals.items()
    ]
    return sorted(found, key=lambda hypothesis: -hypothesis.score)[:width]


def align(logprobs: np.ndarray, labels: Sequence[int], blank: int) -> np.ndarray | None:
    """For each frame of the likeliest path that spells `labels`: the index of its label, or -1 for a blank.

    None if there are too few frames.
    """
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels
    skips = np.full(len(states), -np.inf)  # a blank may be skipped between two different labels
    skips[2:][states[2:] != states[:-2]] = 0
    moves = np.zeros((len(logprobs), len(states)), dtype=np.int8)
    best, options = np.full(len(states) + 2, -np.inf), np.empty((3, len(states)))
    best[2] = 0
    for time, frame in enumerate(logprobs):
        options[0], options[1], options[2] = best[2:], best[1:-1], best[:-2] + skips
        moves[time] = options.argmax(0)
        best[2:] = options.max(0) + frame[states]
    state = len(states) - 1 - int(best[-2] > best[-1])
    if best[state + 2] == -np.inf:
        return None
    path = np.empty(len(logprobs), dtype=np.int64)
    for time in reversed(range(len(logprobs))):
        path[time] = state
        state -= int(moves[time, state])
    return np.where(path % 2, path // 2, -1)
