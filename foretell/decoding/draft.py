"""Draft trees, and what a drafter is."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

ROOT = -1
"""The parent of a node that directly follows the last real token."""


@dataclass
class Draft:
    """Guesses at the next tokens, as a tree whose parents come before their children."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    odds: list[float] = field(default_factory=list)
    """Each node's estimated chance of being accepted, given that its parent is."""
    distributions: dict[int, Tensor] = field(default_factory=dict)
    """By parent (a node or `ROOT`): the fp32 [vocabulary] distribution q that its children were drawn from.

    The draws are independent, with replacement, and the children keep the order of the draws, repeats
    included. The children of a parent that is not listed count as chosen, not drawn.
    """

    @classmethod
    def chain(cls, tokens: list[int], odds: list[float]) -> "Draft":
        """Each token follows the one before. The odds must be from 0 to 1."""
        return cls(tokens, list(range(ROOT, len(tokens) + ROOT)), odds)

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, token: int, parent: int, odds: float) -> int:
        """Append a node and return its number. Odds are held to 0..1, and NaN counts as 0."""
        if not ROOT <= parent < len(self):
            raise ValueError(f"node {len(self)} cannot have parent {parent}")
        self.tokens.append(token)
        self.parents.append(parent)
        self.odds.append(min(odds, 1.0) if odds > 0 else 0.0)
        return len(self) - 1

    def select(self, nodes: Sequence[int]) -> "Draft":
        """The subtree of `nodes`, in that order. Each one's parent must be listed before it."""
        numbers = {ROOT: ROOT}
        draft = Draft()
        for node in nodes:
            numbers[node] = draft.add(self.tokens[node], numbers[self.parents[node]], self.odds[node])
        draft.distributions = {numbers[node]: q for node, q in self.distributions.items() if node in numbers}
        return draft

    def path(self, node: int) -> list[int]:
        """The tokens from the root to `node`, which is the history that a logit rule must add there."""
        tokens = []
        while node != ROOT:
            tokens.append(self.tokens[node])
            node = self.parents[node]
        return tokens[::-1]


@dataclass(frozen=True)
class Verdict:
    """One pass, as a drafter sees it. Row 0 is the last real token, and row `i + 1` is draft node `i`."""

    draft: Draft
    """What was verified: the part of the proposal that was worth its cost."""
    path: list[int]
    """The accepted rows, from row 0."""
    picks: list[int]
    """The target's next token after every row, rejected ones too. On the path, the token that was emitted."""
    logits: Tensor
    hidden: Tensor
    features: Tensor | None = None


class Drafter(Protocol):
    """One generation's source of guesses."""

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        """About `limit` nodes at most, to follow `tokens`: the prompt and all output so far."""

    def observe(self, verdict: Verdict) -> None:
        """Called after every pass, also while drafting is paused. Leave costly work to `propose`."""
