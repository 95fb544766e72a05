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

from foretell.kernels.batch import TreeBatch


@dataclass(frozen=True)
class Sampling:
    """How one request picks tokens. Temperature 0 is greedy."""

    temperature: float = 0.0
    seed: int = 0


class Paths(NamedTuple):
    """The accepted path of each request."""

    nodes: Tensor
    """int32 [requests, max_depth + 1]: node numbers within the request, root first, padded with -1."""
    lengths: Tensor
    """int32 [requests], at least 1: the root is always on the path."""


def pick_tokens(logits: Tensor, batch: TreeBatch, samplings: Sequence[Sampling]) -> tuple[Tensor, Tensor]:
    """The token that follows each node (int32), and its log-probability at temperature 1 (fp32)."""
    logits = logits.float()
    tokens = logits.argmax(-1)
    for span, sampling in zip(batch.spans, samplings, strict=True):
        if sampling.temperature > 0:
            for node in range(span.first, span.first + span.nodes):
                generator = np.random.default_rng([sampling.seed, span.prefix + batch.depths[node]])
                noise = torch.from_numpy(generator.gumbel(size=logits.shape[1])).to(logits)
                tokens[node] = (logits[node] / sampling.temperature + noise).argmax()
    return tokens.int(), logits.gather(1, tokens[:, None])[:, 0] - logits.logsumexp(-1)


def accept_exact(tokens: Tensor, picks: Tensor, batch: TreeBatch) -> Paths:
    """The deepest path on which every node holds its parent's pick. Of equals, the first."""
    drafted, picked = tokens.tolist(), picks.tolist()
    nodes = np.full((len(batch.spans), batch.max_depth + 1), -1, dtype=np.int32)
    lengths = np.empty(len(batch.spans), dtype=np.int32)
    for request, (tree, span) in enumerate(zip(batch.trees, batch.spans, strict=True)):
        paths = {0: [0]}
        for node, parent in enumerate(tree):
            if parent in paths and drafted[span.first + node] == picked[span.first + parent]:
                paths[node] = [*paths[parent], node]
        path = max(paths.values(), key=len)
        nodes[request, : len(path)], lengths[request] = path, len(path)
    return Paths(torch.from_numpy(nodes).to(batch.device), torch.from_numpy(lengths).to(batch.device))
