"""How many nodes of each draft are worth verifying, given the measured cost of a forward pass."""

import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from foretell.decoding.draft import ROOT, Draft

MAX_NODES = 96
"""The most draft nodes of one stream in one pass."""

_FORCED_GAIN = 0.15  # of a guessed token's worth: about what its node would cost in the next pass
_MEASURED_SIZES = (1, 2, 4, 6, 8, 12, 16, 32)  # 6 rows are one tile of the C kernels, where the cost bends


@dataclass(frozen=True)
class PassCost:
    """Seconds for a pass by its number of nodes: flat while reading the weights dominates, then rising."""

    nodes: Sequence[int]
    seconds: Sequence[float]
    seconds_per_row: Sequence[float] = ()
    """What each cached KV row adds to those, where contexts are long enough for it to matter."""

    @classmethod
    def measure(cls, run: Callable[[int], object]) -> "PassCost":
        """Time `run(nodes)`. The best of interleaved rounds is kept, so a busy moment spoils no size."""
        best = np.full(len(_MEASURED_SIZES), np.inf)
        for _ in range(3):
            for index, nodes in enumerate(_MEASURED_SIZES):
                began = time.perf_counter()
                run(nodes)
                best[index] = min(best[index], time.perf_counter() - began)
        return cls(_MEASURED_SIZES, np.minimum.accumulate(best[::-1])[::-1].tolist())

    def growing_to(self, later: "PassCost", rows: int) -> "PassCost":
        """This cost, rising so as to be `later` after `rows` cached rows."""
        added = np.maximum.accumulate(np.subtract(later.seconds, self.seconds).clip(0))
        return PassCost(self.nodes, self.seconds, (added / rows).tolist())

    def after(self, rows: float) -> "PassCost":
        """The cost in a context of that many cached rows."""
        if not self.seconds_per_row:
            return self
        pairs = zip(self.seconds, self.seconds_per_row, strict=True)
        return PassCost(self.nodes, [seconds + per_row * rows for seconds, per_row in pairs])

    def at(self, nodes: int) -> float:
        """Interpolated between the measured sizes on either side, or extrapolated from the last two."""
        high = min(max(bisect_left(self.nodes, nodes), 1), len(self.nodes) - 1)
        slope = (self.seconds[high] - self.seconds[high - 1]) / (self.nodes[high] - self.nodes[high - 1])
        return self.seconds[high] + slope * (nodes - self.nodes[high])


FLAT_COST = PassCost((1, 2), (1.0, 1.0))
"""For a loop that does not size its drafts: every node is free."""


class Proposal(NamedTuple):
    """One stream's draft before sizing, and the room that the stream has for it."""

    draft: Draft
    calibration: float
    """The factor by which to scale its acceptance probabilities."""
    max_nodes: int
    max_depth: int


def size_drafts(proposals: Sequence[Proposal], cost: PassCost, base_nodes: int) -> list[Draft]:
    """Take nodes best first, across the batch, as far as that raises the expected tokens a second.

    `base_nodes` is the number of nodes that the pass carries anyway.
    """
    if not any(proposal.draft for proposal in proposals):
        return [proposal.draft for proposal in proposals]
    candidates = sorted(each for index, proposal in enumerate(proposals) for each in _rank(proposal, index))

    # Not in numpy: a pass leaves the processor's caches cold, and then its few calls cost more than this.
    expected = accumulate((each.gain for each in candidates), initial=float(len(proposals)))
    speeds = [tokens / cost.at(nodes) for nodes, tokens in enumerate(expected, base_nodes)]
    # Forced tokens that follow the root need their rows in some pass, so they never wait for a later one.
    certain = sum(each.negated_priority == -1 for each in candidates)
    chosen: list[list[int]] = [[] for _ in proposals]
    for each in candidates[: speeds.index(max(speeds[certain:]), certain)]:
        chosen[each.stream].append(each.node)
    return [proposal.draft.select(nodes) for proposal, nodes in zip(proposals, chosen, strict=True)]


class _Candidate(NamedTuple):
    """A node. Candidates sort best first, and a parent before its children, so every prefix is a tree."""

    negated_priority: float
    stream: int
    node: int
    gain: float
    """The expected tokens that it adds to the pass."""


def _rank(proposal: Proposal, stream: int) -> list[_Candidate]:
    """A draft's usable nodes, best first. Without a grammar, a node's gain and priority are its probability.

    A guess with a run of forced tokens after it saves one pass, however long the run is, since the next pass
    could carry that run too. So most of the gain comes at the run's last node, and the priority of all its
    nodes is their mean gain.
    """
    draft, calibration, max_nodes, max_depth = proposal
    runs: dict[int, int] = {}  # by node, the number of forced nodes that follow it
    for node in sorted(draft.forced, reverse=True):
        runs[draft.parents[node]] = runs.get(node, 0) + 1
    above, ranked = {ROOT: (1.0, 1.0, 0)}, []
    for node, (parent, prob) in enumerate(zip(draft.parents, draft.accept_probs, strict=True)):
        (path_prob, priority, depth), run = above[parent], runs.get(node, 0)
        if node not in draft.forced:
            path_prob *= min(prob * calibration, 0.99)
            priority = min(path_prob * (1 + _FORCED_GAIN * run) / (1 + run), priority)
        above[node] = path_prob, priority, depth + 1
        if depth < max_depth and path_prob > 0:
            gain = _FORCED_GAIN if run or path_prob == 1 else 1
            ranked.append(_Candidate(-priority, stream, node, path_prob * gain))
    return sorted(ranked)[:max_nodes]
