"""Draft trees, and the interface of a drafter."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from typing import Protocol, TypeVar

from torch import Tensor

ROOT = -1
"""The parent of a node that directly follows the last real token."""

MIN_PATH_PROB = 0.02
"""A node that is less likely than this to be accepted is not worth the time that drafting it takes."""

S = TypeVar("S")


@dataclass
class Draft:
    """Guesses at the next tokens, as a tree whose parents come before their children."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    accept_probs: list[float] = field(default_factory=list)
    """Each node's estimated probability of being accepted, given that its parent is."""
    distributions: dict[int, Tensor] = field(default_factory=dict)
    """By parent (a node or `ROOT`): the fp32 [vocabulary] distribution q that its children were drawn from.

    The draws are independent, with replacement, and the children keep the order of the draws, repeats
    included. The children of a parent that is not listed count as chosen, not drawn.
    """
    forced: set[int] = field(default_factory=set)
    """The nodes that are sure to follow their parents, because a grammar allows nothing else there."""

    @classmethod
    def chain(cls, tokens: list[int], accept_probs: list[float]) -> "Draft":
        """A draft in which each token follows the one before. The probabilities must be from 0 to 1."""
        return cls(tokens, list(range(ROOT, len(tokens) + ROOT)), accept_probs)

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, token: int, parent: int, accept_prob: float) -> int:
        """Append a node and return its index. The probability is clamped to 0..1, and NaN counts as 0."""
        if not ROOT <= parent < (node := len(self.tokens)):
            raise ValueError(f"node {node} cannot have parent {parent}")
        self.tokens.append(token)
        self.parents.append(parent)
        self.accept_probs.append(min(accept_prob, 1.0) if accept_prob > 0 else 0.0)
        return node

    def select(self, nodes: Sequence[int]) -> "Draft":
        """The subtree of `nodes`, in that order. Each one's parent must be listed before it."""
        draft, index = Draft(), {ROOT: ROOT}
        for node in nodes:
            index[node] = draft.add(self.tokens[node], index[self.parents[node]], self.accept_probs[node])
        draft.distributions = {index[node]: q for node, q in self.distributions.items() if node in index}
        draft.forced = {index[node] for node in self.forced if node in index}
        return draft

    def path(self, node: int) -> list[int]:
        """The tokens from the root to `node`, which is the history that a logit rule must add there."""
        tokens = []
        while node != ROOT:
            tokens.append(self.tokens[node])
            node = self.parents[node]
        return tokens[::-1]

    def match(self, tokens: Iterable[int]) -> list[int]:
        """The nodes, from the root down, that hold the longest prefix of `tokens`."""
        nodes = {(self.parents[node], self.tokens[node]): node for node in reversed(range(len(self)))}
        path = [ROOT]
        for token in tokens:
            if (path[-1], token) not in nodes:
                break
            path.append(nodes[path[-1], token])
        return path[1:]


@dataclass(frozen=True)
class Verdict:
    """The result of verifying a draft.

    The verified tree is the draft with the last real token added as its root. So in these lists and tensors,
    row 0 is that token, and row `i + 1` is draft node `i`.
    """

    draft: Draft
    """What was verified: the part of the proposal that was worth its cost."""
    path: list[int]
    """The accepted rows, from row 0."""
    picks: list[int]
    """The target's next token after every row, rejected ones too. On the path, the token that was emitted."""
    logits: Tensor  # [rows, vocabulary]
    hidden: Tensor  # [rows, width]
    features: Tensor | None = None  # [rows, ...]


class Drafter(Protocol):
    """One generation's source of drafts."""

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        """A draft to follow `tokens`, the prompt and output so far. `limit` is a hint; the loop trims."""

    def observe(self, verdict: Verdict) -> None:
        """Called after every pass, also while drafting is paused. Leave costly work to `propose`."""
        return


def grow_tree(
    root: S,
    expand: Callable[[S], Iterable[tuple[int, float, S]]],
    limit: int,
    min_path_prob: float = MIN_PATH_PROB,
) -> Draft:
    """Grow a tree best first, as DySpec does: the next node is always the one most likely to be accepted.

    `expand` lists a node's children as (token, acceptance probability, what to expand for the child's own
    children). A node's path probability is the product of those above it, and their sum is the expected
    number of accepted tokens. No other tree of the same size has a larger sum.
    """
    draft, tiebreak = Draft(), count()
    frontier: list[tuple[float, int, int, int, float, S]] = []
    node, path_prob, state = ROOT, 1.0, root
    for _ in range(limit):
        for token, prob, child in expand(state):
            if path_prob * prob >= min_path_prob:  # false of NaN too
                heappush(frontier, (-path_prob * min(prob, 1.0), next(tiebreak), token, node, prob, child))
        if not frontier:
            break
        negated, _, token, parent, prob, state = heappop(frontier)
        node, path_prob = draft.add(token, parent, prob), -negated
    return draft
