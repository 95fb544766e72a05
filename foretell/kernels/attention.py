"""Attention, torch path.

Queries, keys and values are [nodes, heads, size]; results are [nodes, heads * size].
A cache is one layer's [2, kv_heads, rows, size]: keys, then values.
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from foretell.kernels.batch import TreeBatch


def tree_attention(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, batch: TreeBatch) -> Tensor:
    """Write the nodes' keys and values after each prefix, and attend to the prefix and the ancestors."""
    outputs = []
    for index, (first, nodes, start, prefix) in enumerate(batch.spans):
        own = slice(first, first + nodes)
        keys, values = cache[:, :, start : start + prefix + nodes]
        keys[:, prefix:] = k[own].transpose(0, 1)
        values[:, prefix:] = v[own].transpose(0, 1)
        outputs.append(_attend(q[own], keys, values, batch.masks[index] if nodes > 1 else None))
    return torch.cat(outputs)


def cross_attention(q: Tensor, cache: Tensor, batch: TreeBatch, key_bias: Tensor | None = None) -> Tensor:
    """Attend to each request's prefix alone. `key_bias`, fp32 [rows], is added to the scores of each row."""
    outputs = []
    for first, nodes, start, prefix in batch.spans:
        rows = slice(start, start + prefix)
        keys, values = cache[:, :, rows]
        bias = None if key_bias is None else key_bias[None, rows].to(q.dtype)
        outputs.append(_attend(q[first : first + nodes], keys, values, bias))
    return torch.cat(outputs)


def dense_attention(q: Tensor, k: Tensor, v: Tensor, key_bias: Tensor | None = None) -> Tensor:
    """Let every position of one sequence see every other, as an encoder does."""
    bias = None if key_bias is None else key_bias[None].to(q.dtype)
    return _attend(q, k.transpose(0, 1), v.transpose(0, 1), bias)


def _attend(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    out = scaled_dot_product_attention(
        q.transpose(0, 1)[None], keys[None], values[None], mask, enable_gqa=q.shape[1] != keys.shape[0]
    )
    return out[0].transpose(0, 1).flatten(1)
