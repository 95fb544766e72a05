"""Tree attention and cross-attention: one online softmax over the prefix, then over the tree's own nodes.

A program serves one KV head of one request. Its query tile packs every query head of that group, so the cache
is read once for all of them. When that leaves too few programs to fill the device, the prefix is split among
several and a second kernel merges their parts.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from foretell.kernels.batch import TreeBatch
from foretell.kernels.triton.checks import check_rows

_MAX_SPLITS = 32
_SPLIT_ROWS = 128  # with fewer rows each, merging the parts costs more than splitting saves
_LOG2E = tl.constexpr(math.log2(math.e))
_FLOOR = tl.constexpr(-1e30)  # a running maximum of -inf would make NaN of a tile that is all masked


@triton.jit
def _absorb(
    scores: tl.tensor, values: tl.tensor, top: tl.tensor, total: tl.tensor, weighted: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax, in base 2."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
    weighted = tl.dot(weights.to(values.dtype), values, weighted * fade[:, None], input_precision="ieee")
    return new_top, total * fade + tl.sum(weights, 1), weighted


@triton.jit(do_not_specialize=["words", "splits"])
def attend(
    q: tl.tensor,  # [nodes, heads, SIZE]
    k: tl.tensor,  # [nodes, kv_heads, SIZE], or None for cross-attention
    v: tl.tensor,
    cache: tl.tensor,  # [2, kv_heads, rows, SIZE]
    key_bias: tl.tensor,  # [rows], or None
    spans: tl.tensor,  # [requests, 4]
    ancestors: tl.tensor,  # int64 [nodes, words]
    out: tl.tensor,  # [nodes, heads, splits, SIZE]
    log_totals: tl.tensor,  # [nodes, heads, splits], or None when there is one split
    q_node: int,
    q_head: int,
    k_node: int,
    k_head: int,
    v_node: int,
    v_head: int,
    cache_half: int,
    cache_head: int,
    words: int,
    splits: int,
    scale: float,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    tile, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    kv_head, span = tl.program_id(1), spans + 4 * tl.program_id(2)
    first, nodes, start, prefix = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    if tile * QUERIES >= nodes * GROUP:
        return

    slot, column, lane = tile * QUERIES + tl.arange(0, QUERIES), tl.arange(0, WIDTH), tl.arange(0, KEYS)
    node, head = first + slot // GROUP, kv_head * GROUP + slot % GROUP
    real, within = slot < nodes * GROUP, column[None, :] < SIZE
    queries = tl.load(q + (node * q_node + head * q_head)[:, None] + column, real[:, None] & within, 0.0)
    own_rows = cache + kv_head.to(tl.int64) * cache_head + start.to(tl.int64) * SIZE + column[None, :]
    top = tl.full([QUERIES], _FLOOR, tl.float32)
    total = tl.full([QUERIES], 0.0, tl.float32)
    weighted = tl.full([QUERIES, WIDTH], 0.0, tl.float32)

    share = (prefix + splits * KEYS - 1) // (splits * KEYS) * KEYS
    end = tl.minimum(prefix, (split + 1) * share)
    for begin in range(split * share, end, KEYS):
        # Rows past the end may hold NaN, which a weight of 0 would not cancel, so they are never loaded.
        row = begin + lane
        written = (row < end)[:, None] & within
        keys = tl.load(own_rows + row[:, None] * SIZE, written, 0.0)
        values = tl.load(own_rows + cache_half + row[:, None] * SIZE, written, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if key_bias is not None:
            scores += tl.load(key_bias + start + row, row < end, 0.0)[None, :] * _LOG2E
        scores = tl.where((row < end)[None, :], scores, -float("inf"))
        top, total, weighted = _absorb(scores, values, top, total, weighted)

    if k is not None:
        # The last split takes the tree, as far as this tile's last node, since ancestors come first. It reads
        # the new keys from `k` and not from the cache, so no program waits for another's writes.
        reach = tl.where(split == splits - 1, tl.minimum(nodes, ((tile + 1) * QUERIES - 1) // GROUP + 1), 0)
        for begin in range(0, reach, KEYS):
            other = begin + lane
            present = (other < nodes)[:, None] & within
            new_keys = tl.load(
                k + (first + other)[:, None] * k_node + kv_head * k_head + column, present, 0.0
            )
            new_values = tl.load(
                v + (first + other)[:, None] * v_node + kv_head * v_head + column, present, 0.0
            )
            if (tile + 1) * QUERIES >= nodes * GROUP:  # the last tile meets every node
                tl.store(own_rows + (prefix + other)[:, None] * SIZE, new_keys, present)
                tl.store(own_rows + cache_half + (prefix + other)[:, None] * SIZE, new_values, present)
            word = tl.load(ancestors + node * words + begin // 64, real, 0)
            seen = (word[:, None] >> (other % 64).to(tl.int64)[None, :]) & 1
            affinity = tl.dot(queries, tl.trans(new_keys), input_precision="ieee") * scale
            affinity = tl.where(seen != 0, affinity, -float("inf"))
            top, total, weighted = _absorb(affinity, new_values, top, total, weighted)

    total = tl.where(total == 0, 1.0, total)  # a split with no rows leaves zeros, weighed at the floor
    part = (node * tl.num_programs(1) * GROUP + head) * splits + split
    result = (weighted / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + part.to(tl.int64)[:, None] * SIZE + column, result, real[:, None] & within)
    if log_totals is not None:
        tl.store(log_totals + part, top + tl.log2(total), real)


@triton.jit(do_not_specialize=["rows", "splits"])
def merge_splits(
    parts: tl.tensor,  # [rows, splits, SIZE], where a row is one head of one node
    log_totals: tl.tensor,  # [rows, splits]
    out: tl.tensor,  # [rows, SIZE]
    rows: int,
    splits: int,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    real = (row < rows) & (column < SIZE)
    top = tl.full([ROWS, 1], _FLOOR, tl.float32)
    total = tl.full([ROWS, 1], 0.0, tl.float32)
    weighted = tl.full([ROWS, WIDTH], 0.0, tl.float32)
    for split in range(splits):
        log_total = tl.load(log_totals + row * splits + split, row < rows, 0.0)
        part = tl.load(parts + (row * splits + split) * SIZE + column, real, 0.0)
        new_top = tl.maximum(top, log_total)
        weight, fade = tl.exp2(log_total - new_top), tl.exp2(top - new_top)
        top, total, weighted = new_top, total * fade + weight, weighted * fade + part * weight
    tl.store(out + row * SIZE + column, (weighted / total).to(out.dtype.element_ty), real)


def tree_attention(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, batch: TreeBatch, programs: int) -> Tensor:
    """`programs` is how many it takes to fill the device."""
    for name, tensor in (("keys", k), ("values", v)):
        check_rows(name, tensor, (batch.nodes, cache.shape[1], q.shape[2]), q.dtype)
    return _launch(q, (k, v), cache, batch, None, programs)


def cross_attention(
    q: Tensor, cache: Tensor, batch: TreeBatch, key_bias: Tensor | None, programs: int
) -> Tensor:
    if key_bias is not None:
        check_rows("the key bias", key_bias, (cache.shape[2],), torch.float32)
    return _launch(q, None, cache, batch, key_bias, programs)


def _launch(
    q: Tensor,
    new: tuple[Tensor, Tensor] | None,
    cache: Tensor,
    batch: TreeBatch,
    key_bias: Tensor | None,
    programs: int,
) -> Tensor:
    (_, heads, size), (_, kv_heads, capacity, _) = q.shape, cache.shape
    check_rows("queries", q, (batch.nodes, heads, size), q.dtype)
    check_rows("the cache", cache, (2, kv_heads, capacity, size), q.dtype)
    if (
        heads % kv_heads
        or cache.stride(2) != size
        or (batch.tree_end if new else batch.prefix_end) > capacity
    ):
        raise ValueError(f"queries of {q.shape} and a cache of {cache.shape} do not fit this batch")
    if cache.stride(0) >= 2**31:  # strides reach the kernel as int32
        raise ValueError(f"one layer's keys must be fewer than 2**31 values, not {cache.stride(0)}")

    group, width = heads // kv_heads, max(triton.next_power_of_2(size), 16)
    # Exact fp32 products do not use tensor cores and wide heads fill shared memory, so both take small tiles.
    keys = 32 if q.dtype is torch.float32 or width > 128 else 64
    queries = min(max(triton.next_power_of_2(batch.node_bucket * group), 16), keys)
    tiles = triton.cdiv(batch.node_bucket * group, queries)
    wanted = triton.cdiv(programs, tiles * kv_heads * len(batch.spans))
    splits = max(min(wanted, batch.prefix_bucket // _SPLIT_ROWS, _MAX_SPLITS), 1)

    rows, out = batch.nodes * heads, q.new_empty(batch.nodes, heads * size)
    parts, log_totals = out, None
    if splits > 1:
        parts = q.new_empty(rows, splits, size, dtype=torch.float32)
        log_totals = parts.new_empty(rows, splits)
    ancestors = batch.ancestors if new else None
    new_strides = (*new[0].stride()[:2], *new[1].stride()[:2]) if new else (0, 0, 0, 0)
    attend[tiles * splits, kv_heads, len(batch.spans)](
        *(q, *(new or (None, None)), cache, key_bias, batch.span_table, ancestors, parts, log_totals),
        *(*q.stride()[:2], *new_strides, *cache.stride()[:2]),
        *(0 if ancestors is None else ancestors.shape[1], splits, size**-0.5 * _LOG2E.value),
        *(group, size, queries, keys, width),
        num_warps=8 if queries * width * q.element_size() >= 2**14 else 4,  # or registers would spill
        num_stages=2,
    )
    if splits > 1:
        merge_splits[(triton.cdiv(rows, 8),)](parts, log_totals, out, rows, splits, size, 8, width)
    return out
