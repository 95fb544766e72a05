"""Drafters that exist only to be compared with."""

import random
import time
from collections.abc import Sequence

from foretell.decoding.draft import ROOT, Draft, Drafter, Verdict


class RandomDrafter(Drafter):
    """Random tokens, offered with confidence, after `seconds` of work."""

    def __init__(self, vocabulary: int, seconds: float) -> None:
        self._vocabulary, self._seconds, self._random = vocabulary, seconds, random.Random(0)

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        until = time.perf_counter() + self._seconds
        while time.perf_counter() < until:
            pass
        draft, node = Draft(), ROOT
        for _ in range(min(limit, 16)):
            node = draft.add(self._random.randrange(self._vocabulary), node, 0.9)
        return draft


class BestChain:
    """Of another drafter's tree, the one path with the most expected tokens. The loop picks its length."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        tree = self._drafter.propose(tokens, limit)
        path_probs, sums, paths = {ROOT: 1.0}, {ROOT: 0.0}, {ROOT: list[int]()}
        for node, (parent, prob) in enumerate(zip(tree.parents, tree.accept_probs, strict=True)):
            path_probs[node] = path_probs[parent] * prob
            sums[node], paths[node] = sums[parent] + path_probs[node], [*paths[parent], node]
        return tree.select(paths[max(sums, key=sums.__getitem__)])

    def observe(self, verdict: Verdict) -> None:
        self._drafter.observe(verdict)
