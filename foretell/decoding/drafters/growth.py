"""Growing a tree best first, as DySpec does: the next node is always the one most likely to be accepted."""

from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from itertools import count
from typing import TypeVar

from foretell.decoding.draft import ROOT, Draft

FLOOR = 0.02
"""A node less likely than this is not worth the Python that makes it."""

S = TypeVar("S")


def grow(root: S, expand: Callable[[S], Iterable[tuple[int, float, S]]], limit: int) -> Draft:
    """`expand` lists a node's children as (token, odds, what to expand for that child's own children).

    A node's chance is the product of the odds above it, and the sum of the chances is the expected number of
    accepted tokens. No other tree of the same size has a larger sum.
    """
    draft, ties = Draft(), count()
    frontier: list[tuple[float, int, int, int, float, S]] = []
    node, chance, state = ROOT, 1.0, root
    while len(draft) < limit:
        for token, odds, child in expand(state):
            if chance * odds >= FLOOR:  # false of NaN too
                heappush(frontier, (-chance * min(odds, 1.0), next(ties), token, node, odds, child))
        if not frontier:
            break
        negated, _, token, parent, odds, state = heappop(frontier)
        node, chance = draft.add(token, parent, odds), -negated
    return draft


def follow(draft: Draft, tokens: Iterable[int]) -> list[int]:
    """The nodes that spell the start of `tokens`, from the root down."""
    nodes = {(draft.parents[node], draft.tokens[node]): node for node in reversed(range(len(draft)))}
    path = [ROOT]
    for token in tokens:
        if (path[-1], token) not in nodes:
            break
        path.append(nodes[path[-1], token])
    return path[1:]
