"""Packing a decoder's layers for `decoder.c`, and calling it."""

import ctypes
import struct
from collections.abc import Sequence
from ctypes import c_long

import torch
from torch import Tensor

from foretell.kernels.batch import TreeBatch
from foretell.kernels.native.conformer import check_contiguous, require
from foretell.kernels.native.huge_pages import move_to_huge_pages
from foretell.kernels.native.linear import layer_address
from foretell.kernels.torch.decoder import DecoderLayer


def check_cache(cache: Tensor, *shape: int) -> int:
    """Check an fp16 cache whose sizes are `shape` but for its rows, and return the number of rows."""
    *outer, rows, head_dim = cache.shape
    if cache.dtype is not torch.half or not cache.is_contiguous() or (*outer, head_dim) != shape:
        raise ValueError(f"the cache must be contiguous fp16 of {[*shape[:-1], 'rows', shape[-1]]}")
    return rows


class NativeDecoder:
    def __init__(self, library: ctypes.CDLL, threads: int, layers: Sequence[DecoderLayer]) -> None:
        self._kernel, self._threads, self._layers = library.decoder, threads, layers
        heads, kv_heads, head_dim, eps = shape = layers[0].shape
        require(head_dim % 2 == 0, f"an even head size, not {head_dim}")
        if heads % kv_heads or any(layer.shape != shape for layer in layers):
            raise ValueError("the layers must have the same heads, in whole groups for each KV head")
        self._size = size = getattr(layers[0].o_proj, "out_features", 0)
        self._qkv_size = (heads + 2 * kv_heads) * head_dim
        mlp_size = getattr(layers[0].gate_up_proj, "out_features", 0)
        fields: list[int] = []
        for layer in layers:
            fields += (
                layer_address(layer.qkv_proj, size, self._qkv_size),
                layer_address(layer.o_proj, heads * head_dim, size),
                layer_address(layer.gate_up_proj, size, mlp_size),
                layer_address(layer.down_proj, mlp_size, size),
                0 if layer.qk_norm is None else check_contiguous(layer.qk_norm, heads + kv_heads, head_dim),
            )
        sizes = len(layers), size, mlp_size, heads, kv_heads, head_dim
        self._struct = struct.pack(f"6qd{len(fields)}q", *sizes, eps, *fields)
        move_to_huge_pages(
            x for each in layers for x in (each.qkv_proj, each.o_proj, each.gate_up_proj, each.down_proj)
        )

    def __call__(
        self, x: Tensor, freqs_cis: Tensor, kv_caches: Tensor, batch: TreeBatch, taps: Sequence[int]
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        (heads, kv_heads, head_dim, _), nodes = self._layers[0].shape, batch.num_nodes
        capacity = check_cache(kv_caches, len(self._layers), 2, kv_heads, head_dim)
        if batch.tree_end > capacity or not all(0 <= tap < len(self._layers) for tap in taps):
            raise ValueError(f"this batch and the taps {taps} do not fit a cache of {kv_caches.shape}")
        out, tapped = torch.empty_like(x), x.new_empty(nodes, len(taps), self._size)
        qkv = x.new_empty(nodes, heads + 2 * kv_heads, head_dim)
        self._kernel(
            *(self._struct, check_contiguous(x, nodes, self._size), nodes),
            check_contiguous(freqs_cis.view(torch.float32), nodes, self._qkv_size),
            *(kv_caches.data_ptr(), capacity, batch.span_table.data_ptr(), len(batch.spans)),
            *(batch.parents.data_ptr(), (c_long * len(taps))(*taps), len(taps)),
            *(out.data_ptr(), tapped.data_ptr(), qkv.data_ptr(), self._threads),
        )
        return out, tapped if taps else None, qkv[:, :heads]
