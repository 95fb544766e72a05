"""Attention over draft trees, cross-attention, and an encoder's self-attention.

Queries, keys and values are [nodes, heads, head_dim], and results are [nodes, heads * head_dim].
`kv_cache` is one layer's [2, kv_heads, rows, head_dim]: keys, then values.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from foretell.kernels.batch import TreeBatch
from foretell.kernels.torch.padding import Padding

EncoderAttention = Callable[[Tensor, Sequence[Tensor]], Tensor]
"""`dense_attention` for a batch: from its packed queries, and each input's [keys, 2, heads, head_dim]."""


def tree_attention(q: Tensor, k: Tensor, v: Tensor, kv_cache: Tensor, batch: TreeBatch) -> Tensor:
    """Write the nodes' keys and values after each prefix. A node attends to its prefix and its ancestors."""
    outputs = []
    for request, span in enumerate(batch.spans):
        keys, values = kv_cache[:, :, span.kv_start : span.kv_start + span.prefix_len + span.num_nodes]
        keys[:, span.prefix_len :] = k[span.node_slice].transpose(0, 1)
        values[:, span.prefix_len :] = v[span.node_slice].transpose(0, 1)
        mask = batch.masks[request] if span.num_nodes > 1 else None
        outputs.append(_sdpa(q[span.node_slice], keys, values, mask))
    return torch.cat(outputs)


def cross_attention(q: Tensor, kv_cache: Tensor, batch: TreeBatch, key_bias: Tensor | None = None) -> Tensor:
    """Attend to each request's prefix alone. `key_bias`, fp32 [rows], is added to the scores of each key."""
    outputs = []
    for span in batch.spans:
        rows = slice(span.kv_start, span.kv_start + span.prefix_len)
        keys, values = kv_cache[:, :, rows]
        # A copy, since on a GPU SDPA refuses a mask that starts at an unaligned address.
        bias = None if key_bias is None else key_bias[None, rows].to(q.dtype, copy=True)
        outputs.append(_sdpa(q[span.node_slice], keys, values, bias))
    return torch.cat(outputs)


def dense_attention(q: Tensor, k: Tensor, v: Tensor, key_bias: Tensor | None = None) -> Tensor:
    """Unmasked attention over one sequence, as in an encoder. The queries may be only some of its rows."""
    bias = None if key_bias is None else key_bias[None].to(q.dtype)
    return _sdpa(q, k.transpose(0, 1), v.transpose(0, 1), bias)


def separate_attention(
    dense: Callable[..., Tensor], lengths: Sequence[int], key_biases: Sequence[Tensor | None]
) -> EncoderAttention:
    """One call of `dense` for each input. `lengths` counts their queries."""

    def attend(q: Tensor, kvs: Sequence[Tensor]) -> Tensor:
        inputs = zip(q.split_with_sizes(lengths), kvs, key_biases, strict=True)
        outputs = [dense(queries, kv[:, 0], kv[:, 1], key_bias) for queries, kv, key_bias in inputs]
        return torch.cat(outputs) if outputs[1:] else outputs[0]

    return attend


def padded_attention(
    lengths: Sequence[int], key_biases: Sequence[Tensor | None], device: torch.device, dtype: torch.dtype
) -> EncoderAttention:
    """One call for all inputs, which are padded to the longest."""
    biases = [
        torch.zeros(n, device=device) if b is None else b for n, b in zip(lengths, key_biases, strict=True)
    ]
    queries, keys, bias = Padding(lengths, device), Padding([*map(len, biases)], device), None
    if len({*lengths}) > 1 or any(b is not None for b in key_biases):  # FlashAttention takes no mask.
        bias = keys.pad(torch.cat(biases)).masked_fill_(keys.mask, -torch.inf).to(dtype)[:, None, None]

    def attend(q: Tensor, kvs: Sequence[Tensor]) -> Tensor:
        k, v = keys.pad(torch.cat([*kvs])).permute(2, 0, 3, 1, 4)  # [inputs, heads, keys, head_dim]
        out = scaled_dot_product_attention(queries.pad(q).transpose(1, 2), k, v, bias)
        return queries.pack(out.transpose(1, 2)).flatten(1)

    return attend


def _sdpa(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    out = scaled_dot_product_attention(
        q.transpose(0, 1)[None], keys[None], values[None], mask, enable_gqa=q.shape[1] != keys.shape[0]
    )
    return out[0].transpose(0, 1).flatten(1)
