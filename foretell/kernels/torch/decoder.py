"""A Llama-family decoder's layers, over a batch of trees. In C, all of them are one call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from foretell.kernels.batch import TreeBatch
from foretell.kernels.torch.linear import Linear

TreeAttention = Callable[[Tensor, Tensor, Tensor, Tensor, TreeBatch], Tensor]


def apply_rope(qkv: Tensor, freqs_cis: Tensor) -> None:
    """Rotate an interleaved [nodes, all heads * head_dim] in place."""
    if qkv.dtype is torch.float32:
        qkv.view(torch.complex64).mul_(freqs_cis)
    else:  # torch has no complex bf16
        qkv.copy_(qkv.float().view(torch.complex64).mul_(freqs_cis).view(torch.float32))


class DecoderShape(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    qk_norm_eps: float


@dataclass(frozen=True)
class DecoderLayer:
    """Self-attention and a gated MLP. Each one's norm is in its first layer."""

    shape: DecoderShape
    qkv_proj: Linear
    o_proj: Linear
    gate_up_proj: Linear
    down_proj: Linear
    qk_norm: Tensor | None
    """[num_heads + num_kv_heads, head_dim]: the weights of an RMS norm on each query and key."""

    def attend(
        self, attention: TreeAttention, x: Tensor, freqs_cis: Tensor, kv_cache: Tensor, batch: TreeBatch
    ) -> tuple[Tensor, Tensor]:
        """Self-attention with its residual, [nodes, hidden_size], and its queries."""
        (num_heads, num_kv_heads, head_dim, eps), qkv = self.shape, self.qkv_proj(x)
        heads = qkv.view(batch.num_nodes, -1, head_dim)
        if self.qk_norm is not None:
            qk = heads[:, : len(self.qk_norm)]
            torch.mul(rms_norm(qk, (head_dim,), None, eps), self.qk_norm, out=qk)
        apply_rope(qkv, freqs_cis)
        q, k, v = heads.split_with_sizes((num_heads, num_kv_heads, num_kv_heads), 1)
        return self.o_proj(attention(q, k, v, kv_cache, batch), x), q


class Decoder(Protocol):
    def __call__(
        self, x: Tensor, freqs_cis: Tensor, kv_caches: Tensor, batch: TreeBatch, taps: Sequence[int]
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """The last layer's output, those of the `taps` as [nodes, taps, hidden_size], and the last queries.

        `kv_caches` is [layers, 2, kv_heads, rows, head_dim], and `taps` are ascending numbers of layers.
        """


@dataclass(frozen=True)
class DecoderStack:
    layers: Sequence[DecoderLayer]
    attention: TreeAttention

    def __call__(
        self, x: Tensor, freqs_cis: Tensor, kv_caches: Tensor, batch: TreeBatch, taps: Sequence[int]
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        tapped = []
        for index, (layer, kv_cache) in enumerate(zip(self.layers, kv_caches.unbind(), strict=True)):
            x, queries = layer.attend(self.attention, x, freqs_cis, kv_cache, batch)
            x = layer.down_proj(layer.gate_up_proj(x), x)
            if index in taps:
                tapped.append(x)
        return x, torch.stack(tapped, 1) if tapped else None, queries
