"""One step of an EAGLE drafter: from new nodes of its tree to their likely children. It is one call in C."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm

from foretell.kernels.batch import TreeBatch, upload
from foretell.kernels.torch.decoder import TreeAttention, apply_rope
from foretell.kernels.torch.linear import Linear

EPS = 1e-6

Guess = tuple[int, int, float]
"""Which of a step's outputs it is for, a token, and the token's probability."""


class EagleTree(NamedTuple):
    """The nodes that the drafter has read for one draft. Each step adds some at the end."""

    cache: Tensor
    """[2, heads, rows, head_dim]. Node `i` has row `prefix_len + i`."""
    prefix_len: int
    parents: list[int]
    positions: list[int]
    hidden: Tensor
    """[at least as many nodes, width]: the hidden states of the nodes that have guesses."""


class EagleStep(Protocol):
    def __call__(
        self, tree: EagleTree, features: Tensor | None, embeddings: Tensor, floors: Sequence[float]
    ) -> list[Guess]:
        """Read the tree's last nodes, whose tokens' `embeddings` are [nodes, target width].

        Each is paired with the target's `features` [nodes, taps, target width], or else with its parent's
        hidden state. The last `len(floors)` nodes get guesses: the tokens that are at least that probable,
        in any order.
        """


@dataclass(frozen=True)
class EagleLayer:
    feature_proj: Linear
    hidden_proj: Linear
    qkv_proj: Linear
    o_proj: Linear
    mlps: Sequence[tuple[Linear, Linear]]
    head: Linear
    scale: Tensor
    shift: Tensor
    """[taps, target width], as is `scale`. Together they standardise the normalised features."""
    freqs_cis: Tensor
    """complex [positions, head_dim / 2]"""
    vocabulary: Tensor
    """int64: the token of each of the head's outputs."""
    attention: TreeAttention

    def embed(self, features: Tensor, embeddings: Tensor) -> Tensor:
        """Inputs [rows, width] from the target's features, each with the token that follows it."""
        standardized = torch.addcmul(self.shift, _norm(features), self.scale).flatten(1)
        return self.feature_proj(torch.cat([standardized, _norm(embeddings)], 1))

    def project(self, x: Tensor, positions: Sequence[int]) -> Tensor:
        """[rows, 3, heads, head_dim]: queries, keys and values."""
        freqs_cis = self.freqs_cis.index_select(0, upload(positions, x.device))
        qkv = self.qkv_proj(x).view(len(x), 3, -1, 2 * freqs_cis.shape[1])
        apply_rope(qkv[:, :2], freqs_cis[:, None, None])
        return qkv

    def __call__(
        self, tree: EagleTree, features: Tensor | None, embeddings: Tensor, floors: Sequence[float]
    ) -> list[Guess]:
        nodes, device = len(tree.parents), embeddings.device
        first = nodes - len(embeddings)
        if features is None:
            above = tree.hidden.index_select(0, upload(tree.parents[first:], device))
            x = self.hidden_proj(torch.cat([_norm(above), _norm(embeddings)], 1))
        else:
            x = self.embed(features, embeddings)
        # Tree attention takes a whole tree, so the earlier nodes bring their keys and values back.
        qkv = pad(self.project(x, tree.positions[first:]), (0, 0, 0, 0, 0, 0, first, 0))
        qkv[:first, 1:] = tree.cache.narrow(2, tree.prefix_len, first).permute(2, 0, 1, 3)
        q, k, v = qkv.unbind(1)
        attended = self.attention(
            q, k, v, tree.cache, TreeBatch([tree.parents], [0], [tree.prefix_len], device)
        )
        x = self.o_proj(attended[-len(floors) :], x[-len(floors) :])
        for up_proj, down_proj in self.mlps:
            x = down_proj(up_proj(x), x)
        tree.hidden[nodes - len(floors) : nodes] = x
        return self.guesses(self.head(x), floors)

    def guesses(self, logits: Tensor, floors: Sequence[float]) -> list[Guess]:
        probs = logits.float().softmax(1).cpu()
        rows, columns = (probs >= torch.tensor(floors)[:, None]).nonzero().unbind(1)
        found = rows, self.vocabulary[columns], probs[rows, columns]
        return list(zip(*(each.tolist() for each in found), strict=True))


def _norm(x: Tensor) -> Tensor:
    return rms_norm(x, x.shape[-1:], eps=EPS)
