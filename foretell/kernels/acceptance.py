"""Exact acceptance, torch path: pick the target's token at every node, then follow the matching children.

Sampling is Gumbel-max with noise keyed on the seed and the position. A node therefore draws the token that
plain decoding would draw there, and a draft cannot change the output.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foretell.api.errors import OptionError
from foretell.kernels import noise
from foretell.kernels.batch import TreeBatch

_NUCLEUS_GUESS = 256  # tokens ranked at first for top-p: sorting a whole vocabulary costs more than a pass


@dataclass(frozen=True)
class Sampling:
    """How one request picks tokens: temperature, then top-k, then top-p. Temperature 0 is greedy.

    Tokens that tie with the last one kept are kept too, so that no path depends on the order of a sort.
    """

    temperature: float = 0.0
    seed: int = 0
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if self.temperature != 0 and not 1e-6 <= self.temperature <= 1e6:
            raise OptionError(f"temperature must be 0, or from 1e-6 to 1e6, not {self.temperature}")
        if not isinstance(self.seed, int):
            raise OptionError(f"seed must be an integer, not {self.seed!r}")
        if not isinstance(self.top_k, int) or self.top_k < 0:
            raise OptionError(f"top_k must be a positive integer, or 0 for no limit, not {self.top_k!r}")
        if not 0 < self.top_p <= 1:
            raise OptionError(f"top_p must be above 0 and at most 1, not {self.top_p}")

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1)

    def truncate(self, logits: Tensor) -> Tensor:
        """fp32 [rows, vocabulary] with -inf for the tokens that top-k and top-p rule out."""
        logits = logits.float()
        if 0 < self.top_k < logits.shape[1]:
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[:, -1:], -torch.inf)
        if self.top_p < 1:
            logits = logits.masked_fill(logits < self._nucleus_floor(logits), -torch.inf)
        return logits

    def distribution(self, logits: Tensor) -> Tensor:
        """fp32 [rows, vocabulary]: the chance of each token. The temperature must be above 0."""
        return (self.truncate(logits) / self.temperature).softmax(-1)

    def _nucleus_floor(self, logits: Tensor) -> Tensor:
        """[rows, 1]: the lowest logit of the fewest tokens whose chances sum to `top_p`."""
        chances, width = (logits / self.temperature).softmax(-1), _NUCLEUS_GUESS
        while True:
            ranked, tokens = logits.topk(min(width, logits.shape[1]))
            short = chances.gather(1, tokens).cumsum(-1) < self.top_p
            if width >= logits.shape[1] or not short[:, -1].any():
                return ranked.gather(1, short[:, :-1].sum(-1, keepdim=True))
            width *= 16


class Paths(NamedTuple):
    """The accepted path of each request."""

    nodes: Tensor
    """int32 [requests, max_depth + 1]: node numbers within the request, root first, padded with -1."""
    lengths: Tensor
    """int32 [requests], at least 1: the root is always on the path."""

    @classmethod
    def pack(cls, paths: Sequence[Sequence[int]], batch: TreeBatch) -> "Paths":
        nodes = np.full((len(paths), batch.max_depth + 1), -1, dtype=np.int32)
        lengths = np.empty(len(paths), dtype=np.int32)
        for request, path in enumerate(paths):
            nodes[request, : len(path)], lengths[request] = path, len(path)
        return cls(torch.from_numpy(nodes).to(batch.device), torch.from_numpy(lengths).to(batch.device))


class Accepted(NamedTuple):
    """What a rule decided. A request's output is the pick of each node on its path."""

    paths: Paths
    picks: Tensor
    """int32 [nodes]: on a path, the token that the rule emits after the node; elsewhere, the target's own."""
    logprobs: Tensor
    """fp32 [nodes]: of each pick, at temperature 1 and without truncation."""

    @classmethod
    def of(cls, paths: Paths, picks: Sequence[int], logits: Tensor) -> "Accepted":
        tokens = torch.tensor(picks, device=logits.device)
        return cls(paths, tokens.int(), _logprobs(logits.float(), tokens))


def pick_tokens(logits: Tensor, batch: TreeBatch, samplings: Sequence[Sampling]) -> tuple[Tensor, Tensor]:
    """The token that follows each node (int32), and its log-probability at temperature 1 (fp32)."""
    logits = logits.float()
    tokens = logits.argmax(-1)
    for span, sampling in zip(batch.spans, samplings, strict=True):
        if sampling.temperature > 0:
            own = slice(span.first, span.first + span.nodes)
            depths = batch.depths[own]
            keys = [noise.key(sampling.seed, span.prefix + depth) for depth in range(max(depths) + 1)]
            by_depth = [noise.gumbel(key, logits.shape[1], logits.device) for key in keys]
            scores = torch.stack([by_depth[depth] for depth in depths]).mul_(sampling.temperature)
            tokens[own] = scores.add_(sampling.truncate(logits[own])).argmax(-1)
    return tokens.int(), _logprobs(logits, tokens)


def accept_exact(tokens: Tensor, picks: Tensor, batch: TreeBatch) -> Paths:
    """The deepest path on which every node holds its parent's pick. Of equals, the first."""
    drafted, picked = tokens.tolist(), picks.tolist()
    deepest = []
    for tree, span in zip(batch.trees, batch.spans, strict=True):
        paths = {0: [0]}
        for node, parent in enumerate(tree):
            if parent in paths and drafted[span.first + node] == picked[span.first + parent]:
                paths[node] = [*paths[parent], node]
        deepest.append(max(paths.values(), key=len))
    return Paths.pack(deepest, batch)


def _logprobs(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.gather(1, tokens[:, None])[:, 0] - logits.logsumexp(-1)
