"""How much of each draft is worth verifying, from the measured cost of a pass and the drafter's record."""

import time
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from foretell.decoding.draft import ROOT, Draft

MAX_NODES = 96
"""The most draft nodes of one stream in one pass."""

_MEASURED = (1, 2, 4, 8, 12, 16, 32)


@dataclass(frozen=True)
class PassCost:
    """Seconds for a pass by its number of nodes: flat while reading the weights dominates, then rising."""

    nodes: Sequence[int]
    seconds: Sequence[float]
    growth: Sequence[float] = ()
    """What each cached row adds to those, where contexts are long enough for it to matter."""

    @classmethod
    def measure(cls, run: Callable[[int], object]) -> "PassCost":
        """Time `run(nodes)`. The best of interleaved rounds is kept, so a busy moment spoils no size."""
        best = np.full(len(_MEASURED), np.inf)
        for _ in range(3):
            for index, nodes in enumerate(_MEASURED):
                began = time.perf_counter()
                run(nodes)
                best[index] = min(best[index], time.perf_counter() - began)
        return cls(_MEASURED, np.minimum.accumulate(best[::-1])[::-1].tolist())

    def growing(self, later: "PassCost", rows: int) -> "PassCost":
        """This cost, rising so as to be `later` after `rows` cached rows."""
        added = np.maximum.accumulate(np.subtract(later.seconds, self.seconds).clip(0))
        return PassCost(self.nodes, self.seconds, (added / rows).tolist())

    def after(self, rows: float) -> "PassCost":
        if not self.growth:
            return self
        return PassCost(self.nodes, [s + g * rows for s, g in zip(self.seconds, self.growth, strict=True)])

    def at(self, nodes: int) -> float:
        """On the line through the measured sizes on either side, or through the last two."""
        high = min(max(bisect_left(self.nodes, nodes), 1), len(self.nodes) - 1)
        slope = (self.seconds[high] - self.seconds[high - 1]) / (self.nodes[high] - self.nodes[high - 1])
        return self.seconds[high] + slope * (nodes - self.nodes[high])

    def __call__(self, nodes: np.ndarray) -> np.ndarray:
        return np.array([self.at(count) for count in nodes.tolist()])


class Record:
    """How a drafter's recent hits compare with the odds that it gave."""

    _PRIOR, _MEMORY, _IDLE_MEMORY = 3.0, 0.9, 0.98

    def __init__(self) -> None:
        self._promised = self._hits = 0.0

    @property
    def trust(self) -> float:
        """The factor that would have made its odds right."""
        return (self._hits + self._PRIOR) / (self._promised + self._PRIOR)

    def score(self, draft: Draft, parents: Collection[int], hits: int) -> None:
        """The children of `parents` were put to the test, and `hits` of them were right."""
        promised = sum(o for o, parent in zip(draft.odds, draft.parents, strict=True) if parent in parents)
        # Old misses fade without a draft too, or a drafter that was cut to nothing would never return.
        memory = self._MEMORY if draft else self._IDLE_MEMORY
        self._promised = self._promised * memory + promised
        self._hits = self._hits * memory + hits


class Ledger:
    """One generation's account with its drafter, in units of that stream's share of a plain pass.

    Accepted tokens pay in; drafting time and extra nodes pay out. An empty account pauses drafting until a
    small allowance refills it, which bounds a useless drafter's cost and lets it be tried again.
    """

    OPENING, ALLOWANCE, CEILING = 1.25, 0.01, 8.0

    def __init__(self) -> None:
        self.balance = self.OPENING
        self._record = Record()

    @property
    def trust(self) -> float:
        return self._record.trust

    def settle(self, draft: Draft, path: Sequence[int], cost: float) -> None:
        """Record a pass. `path` counts rows as a `Verdict` does."""
        accepted = len(path) - 1
        self.balance = min(self.balance + self.ALLOWANCE + accepted - cost, self.CEILING)
        self._record.score(draft, {row - 1 for row in path}, accepted)


@dataclass(frozen=True)
class Offer:
    """One stream's proposal, and the room that the stream has for it."""

    draft: Draft
    trust: float
    max_nodes: int
    max_depth: int


def choose(offers: Sequence[Offer], cost: PassCost, required: int) -> list[Draft]:
    """Take nodes best first, across the batch, as far as that raises the expected tokens a second.

    `required` is the number of nodes that the pass carries anyway.
    """
    if not any(offer.draft for offer in offers):
        return [offer.draft for offer in offers]
    candidates: list[tuple[float, int, int]] = []
    for stream, offer in enumerate(offers):
        chances, depths = {ROOT: 1.0}, {ROOT: 0}
        for node, (parent, odds) in enumerate(zip(offer.draft.parents, offer.draft.odds, strict=True)):
            chances[node] = chances[parent] * min(odds * offer.trust, 0.99)
            depths[node] = depths[parent] + 1
        # A child's chance is below its parent's, so every prefix of this order is a tree.
        usable = [n for n in range(len(offer.draft)) if depths[n] <= offer.max_depth and chances[n] > 0]
        candidates += sorted((-chances[node], stream, node) for node in usable)[: offer.max_nodes]
    candidates.sort()

    # Not in numpy: a pass leaves the processor's caches cold, and then its few calls cost more than this.
    tokens = accumulate((-negated for negated, _, _ in candidates), initial=float(len(offers)))
    speeds = [expected / cost.at(nodes) for nodes, expected in enumerate(tokens, required)]
    count = speeds.index(max(speeds))
    chosen: list[list[int]] = [[] for _ in offers]
    for _, stream, node in candidates[:count]:
        chosen[stream].append(node)
    return [offer.draft.select(nodes) for offer, nodes in zip(offers, chosen, strict=True)]
