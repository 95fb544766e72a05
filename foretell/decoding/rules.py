"""Acceptance rules: which part of a verified draft becomes output. docs/kernels.md defines each."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from foretell.api.errors import OptionError
from foretell.decoding.draft import ROOT, Draft
from foretell.decoding.sizing import MAX_NODES
from foretell.kernels import Accepted, Backend, GroupTable, Paths, Sampling, TreeBatch
from foretell.kernels.batch import upload


class Candidates(NamedTuple):
    """The verified trees of some streams. Each tree is the stream's last real token, then its draft."""

    logits: Tensor  # [nodes, vocabulary]
    tokens: Tensor  # [nodes]
    batch: TreeBatch
    drafts: Sequence[Draft]
    samplings: Sequence[Sampling]
    output_lengths: Sequence[int]

    def draft_distributions(self) -> dict[int, Tensor]:
        """By node of the batch, the distribution q that its children were drawn from."""
        return {
            span.node_start + 1 + parent: q
            for span, draft in zip(self.batch.spans, self.drafts, strict=True)
            for parent, q in draft.distributions.items()
        }

    def select(self, streams: slice) -> "Candidates":
        """Neighbouring streams, whose tensors are views."""
        trees, spans = self.batch.trees[streams], self.batch.spans[streams]
        starts, prefixes = [span.kv_start for span in spans], [span.prefix_len for span in spans]
        batch = TreeBatch(trees, starts, prefixes, self.batch.device)
        nodes = slice(spans[0].node_start, spans[0].node_start + batch.num_nodes)
        lists = self.drafts[streams], self.samplings[streams], self.output_lengths[streams]
        return Candidates(self.logits[nodes], self.tokens[nodes], batch, *lists)


class Rule(ABC):
    """An acceptance rule. Streams whose rules are equal share the kernels' launches."""

    lossy: ClassVar[str | None] = None
    """The name for `stats.lossy`, if the rule changes the answer."""
    needs_temperature: ClassVar[bool] = False
    """Whether it weighs p against q, which needs a temperature above 0."""
    draft_size: int | None
    """If set, every pass drafts this many nodes whatever they cost, so that a seed repeats its output."""

    def __post_init__(self) -> None:
        if self.draft_size is not None and not 1 <= self.draft_size <= MAX_NODES:
            raise OptionError(f"draft_size must be from 1 to {MAX_NODES}, not {self.draft_size}")

    @abstractmethod
    def accept(self, backend: Backend, candidates: Candidates) -> Accepted: ...

    def trim(self, draft: Draft, max_nodes: int, max_depth: int) -> Draft:
        """Cut a draft of fixed size by its shape alone. Looking at the tokens' probabilities would bias q."""
        if len(draft) <= min(max_nodes, max_depth):
            return draft
        depths = {ROOT: 0}
        for node, parent in enumerate(draft.parents):
            depths[node] = depths[parent] + 1
        return draft.select([node for node in range(len(draft)) if depths[node] <= max_depth][:max_nodes])


@dataclass(frozen=True)
class Exact(Rule):
    """The tokens of plain decoding with the same seed, whatever is drafted."""

    draft_size: int | None = None

    def accept(self, backend: Backend, candidates: Candidates) -> Accepted:
        picks, logprobs = backend.pick_tokens(candidates.logits, candidates.batch, candidates.samplings)
        return Accepted(backend.accept_exact(candidates.tokens, picks, candidates.batch), picks, logprobs)


@dataclass(frozen=True)
class Rejection(Rule):
    """p/q rejection sampling: the target's distribution, but not the tokens of plain decoding."""

    draft_size: int
    needs_temperature = True

    def accept(self, backend: Backend, candidates: Candidates) -> Accepted:
        logits, tokens, batch, _, samplings, _ = candidates
        return backend.accept_rejection(logits, tokens, batch, samplings, candidates.draft_distributions())


@dataclass(frozen=True)
class Groups(Rule):
    """Rejection sampling over groups of similar tokens. Of a tree it verifies the chain of first children."""

    table: GroupTable
    draft_size: int
    lossy = "group_acceptance"
    needs_temperature = True

    def accept(self, backend: Backend, candidates: Candidates) -> Accepted:
        logits, tokens, batch, _, samplings, _ = candidates
        q = candidates.draft_distributions()
        return backend.accept_groups(logits, tokens, batch, samplings, q, self.table)

    def trim(self, draft: Draft, max_nodes: int, max_depth: int) -> Draft:
        chain = [ROOT]
        for node, parent in enumerate(draft.parents):
            if parent == chain[-1]:
                chain.append(node)
        kept = chain[1 : 1 + min(max_nodes, max_depth)]
        return draft if len(kept) == len(draft) else draft.select(kept)


@dataclass(frozen=True)
class Tolerance(Rule):
    """Accepts a drafted action bin that is near the target's. The output depends on what was drafted."""

    bins: range
    """The tokens that stand for bins, in order."""
    radii: tuple[int, ...]
    """Output token `i` may be off by `radii[i % len(radii)]` bins: one a dimension, and 0 for a gripper."""
    draft_size: int | None = None
    lossy = "tolerance_acceptance"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.radii or min(self.radii) < 0:
            raise OptionError(f"radii must be one or more counts of bins, not {self.radii}")

    def accept(self, backend: Backend, candidates: Candidates) -> Accepted:
        logits, tokens, batch, _, samplings, output_lengths = candidates
        radii = [
            self.radii[(before + depth - 1) % len(self.radii)]
            for span, before in zip(batch.spans, output_lengths, strict=True)
            for depth in batch.depths[span.node_slice]
        ]
        tolerances = upload(radii, batch.device)
        return backend.accept_tolerance(logits, tokens, batch, samplings, tolerances, self.bins)


def accept(backend: Backend, rules: Sequence[Rule], candidates: Candidates) -> Accepted:
    """Apply each stream's rule. Each run of neighbours with equal rules takes one call."""
    if rules.count(rules[0]) == len(rules):
        return rules[0].accept(backend, candidates)
    parts, end = [], 0
    for rule, run in groupby(rules):
        begin, end = end, end + len(list(run))
        parts.append(rule.accept(backend, candidates.select(slice(begin, end))))
    paths, picks, logprobs = zip(*parts, strict=True)
    width = candidates.batch.max_depth + 1
    nodes = torch.cat([functional.pad(p.nodes, (0, width - p.nodes.shape[1]), value=-1) for p in paths])
    return Accepted(
        Paths(nodes, torch.cat([p.lengths for p in paths])), torch.cat(picks), torch.cat(logprobs)
    )
