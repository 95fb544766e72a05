"""Tree attention and cross-attention: FlashAttention's online softmax over the prefix, then over the tree.

A program serves one KV head of one request. Its query block packs every query head of that group, so the
cache is read once for all of them. When that leaves too few programs to fill the device, the prefix is split
among several, as in Flash-Decoding, and a second kernel merges their outputs.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from foretell.kernels.batch import TreeBatch
from foretell.kernels.triton.checks import check_tensor

_MAX_SPLITS = 32
MIN_SPLIT_ROWS = 128  # with fewer rows each, merging the splits costs more than splitting saves
_LOG2E = tl.constexpr(math.log2(math.e))
_MIN_SCORE = tl.constexpr(-1e30)  # a running maximum of -inf would make NaN of a block that is all masked


@triton.jit
def _online_softmax(
    scores: tl.tensor, values: tl.tensor, m_i: tl.tensor, l_i: tl.tensor, acc: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add one block of base-2 scores to the running maximum `m_i`, sum `l_i` and output `acc`."""
    m_new = tl.maximum(m_i, tl.max(scores, 1))
    p, alpha = tl.exp2(scores - m_new[:, None]), tl.exp2(m_i - m_new)
    acc = tl.dot(p.to(values.dtype), values, acc * alpha[:, None], input_precision="ieee")
    return m_new, l_i * alpha + tl.sum(p, 1), acc


@triton.jit(do_not_specialize=["num_words", "num_splits"])
def attention_kernel(
    q: tl.tensor,  # [nodes, heads, HEAD_DIM]
    k: tl.tensor,  # [nodes, kv_heads, HEAD_DIM], or None for cross-attention
    v: tl.tensor,
    kv_cache: tl.tensor,  # [2, kv_heads, rows, HEAD_DIM]
    key_bias: tl.tensor,  # [rows], or None
    spans: tl.tensor,  # [requests, 4]
    ancestors: tl.tensor,  # int64 [nodes, num_words]
    out: tl.tensor,  # [nodes, heads, num_splits, HEAD_DIM]
    lse: tl.tensor,  # [nodes, heads, num_splits]: base-2 log-sum-exp, or None when there is one split
    stride_qn: int,  # strides between nodes (n), heads (h), and the cache's keys and values (kv)
    stride_qh: int,
    stride_kn: int,
    stride_kh: int,
    stride_vn: int,
    stride_vh: int,
    stride_ckv: int,
    stride_ch: int,
    num_words: int,
    num_splits: int,
    scale: float,
    GROUP: tl.constexpr,  # query heads for each KV head
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    block, split = tl.program_id(0) // num_splits, tl.program_id(0) % num_splits
    kv_head, span = tl.program_id(1), spans + 4 * tl.program_id(2)
    node_start, num_nodes = tl.load(span), tl.load(span + 1)
    kv_start, prefix_len = tl.load(span + 2), tl.load(span + 3)
    if block * BLOCK_M >= num_nodes * GROUP:
        return

    offs_m, offs_d = block * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    node, head = node_start + offs_m // GROUP, kv_head * GROUP + offs_m % GROUP
    mask_m, mask_d = offs_m < num_nodes * GROUP, offs_d[None, :] < HEAD_DIM
    q_ptrs = q + (node * stride_qn + head * stride_qh)[:, None] + offs_d
    queries = tl.load(q_ptrs, mask_m[:, None] & mask_d, 0.0)
    k_cache = kv_cache + kv_head.to(tl.int64) * stride_ch + kv_start.to(tl.int64) * HEAD_DIM + offs_d[None, :]
    m_i = tl.full([BLOCK_M], _MIN_SCORE, tl.float32)
    l_i = tl.full([BLOCK_M], 0.0, tl.float32)
    acc = tl.full([BLOCK_M, BLOCK_D], 0.0, tl.float32)

    split_rows = (prefix_len + num_splits * BLOCK_N - 1) // (num_splits * BLOCK_N) * BLOCK_N
    end = tl.minimum(prefix_len, (split + 1) * split_rows)
    for begin in range(split * split_rows, end, BLOCK_N):
        # Rows past the end may hold NaN, which a weight of 0 would not cancel, so they are never loaded.
        row = begin + tl.arange(0, BLOCK_N)
        mask_kv = (row < end)[:, None] & mask_d
        keys = tl.load(k_cache + row[:, None] * HEAD_DIM, mask_kv, 0.0)
        values = tl.load(k_cache + stride_ckv + row[:, None] * HEAD_DIM, mask_kv, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if key_bias is not None:
            scores += tl.load(key_bias + kv_start + row, row < end, 0.0)[None, :] * _LOG2E
        scores = tl.where((row < end)[None, :], scores, -float("inf"))
        m_i, l_i, acc = _online_softmax(scores, values, m_i, l_i, acc)

    if k is not None:
        # The last split also takes the tree, up to this block's last node, since ancestors come first. It
        # reads the new keys from `k` and not from the cache, so no program waits for another's writes.
        tree_end = tl.minimum(num_nodes, ((block + 1) * BLOCK_M - 1) // GROUP + 1)
        for begin in range(0, tl.where(split == num_splits - 1, tree_end, 0), BLOCK_N):
            offs_n = begin + tl.arange(0, BLOCK_N)
            key_node, mask_new = (node_start + offs_n)[:, None], (offs_n < num_nodes)[:, None] & mask_d
            new_keys = tl.load(k + key_node * stride_kn + kv_head * stride_kh + offs_d, mask_new, 0.0)
            new_values = tl.load(v + key_node * stride_vn + kv_head * stride_vh + offs_d, mask_new, 0.0)
            if (block + 1) * BLOCK_M >= num_nodes * GROUP:  # only the last block visits every node
                new_rows = k_cache + (prefix_len + offs_n)[:, None] * HEAD_DIM
                tl.store(new_rows, new_keys, mask_new)
                tl.store(new_rows + stride_ckv, new_values, mask_new)
            word = tl.load(ancestors + node * num_words + begin // 64, mask_m, 0)
            is_ancestor = (word[:, None] >> (offs_n % 64).to(tl.int64)[None, :]) & 1
            tree_scores = tl.dot(queries, tl.trans(new_keys), input_precision="ieee") * scale
            tree_scores = tl.where(is_ancestor != 0, tree_scores, -float("inf"))
            m_i, l_i, acc = _online_softmax(tree_scores, new_values, m_i, l_i, acc)

    l_i = tl.where(l_i == 0, 1.0, l_i)  # an empty split outputs zeros, and its `lse` gives them no weight
    out_row = (node * tl.num_programs(1) * GROUP + head) * num_splits + split
    result = (acc / l_i[:, None]).to(out.dtype.element_ty)
    tl.store(out + out_row.to(tl.int64)[:, None] * HEAD_DIM + offs_d, result, mask_m[:, None] & mask_d)
    if lse is not None:
        tl.store(lse + out_row, m_i + tl.log2(l_i), mask_m)


@triton.jit(do_not_specialize=["num_rows", "num_splits"])
def merge_splits_kernel(
    partials: tl.tensor,  # [num_rows, num_splits, HEAD_DIM], where a row is one head of one node
    lse: tl.tensor,  # [num_rows, num_splits]
    out: tl.tensor,  # [num_rows, HEAD_DIM]
    num_rows: int,
    num_splits: int,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    row, offs_d = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_D)[None, :]
    mask = (row < num_rows) & (offs_d < HEAD_DIM)
    m_i = tl.full([BLOCK_M, 1], _MIN_SCORE, tl.float32)
    l_i = tl.full([BLOCK_M, 1], 0.0, tl.float32)
    acc = tl.full([BLOCK_M, BLOCK_D], 0.0, tl.float32)
    for split in range(num_splits):
        split_lse = tl.load(lse + row * num_splits + split, row < num_rows, 0.0)
        partial = tl.load(partials + (row * num_splits + split) * HEAD_DIM + offs_d, mask, 0.0)
        m_new = tl.maximum(m_i, split_lse)
        weight, alpha = tl.exp2(split_lse - m_new), tl.exp2(m_i - m_new)
        m_i, l_i, acc = m_new, l_i * alpha + weight, acc * alpha + partial * weight
    tl.store(out + row * HEAD_DIM + offs_d, (acc / l_i).to(out.dtype.element_ty), mask)


def attention(
    q: Tensor,
    kv: tuple[Tensor, Tensor] | None,
    kv_cache: Tensor,
    batch: TreeBatch,
    key_bias: Tensor | None,
    min_programs: int,
) -> Tensor:
    """Tree attention with the nodes' own keys and values as `kv`, or cross-attention with None."""
    (_, heads, head_dim), (_, kv_heads, capacity, _) = q.shape, kv_cache.shape
    check_tensor("queries", q, (batch.num_nodes, heads, head_dim), q.dtype)
    check_tensor("the cache", kv_cache, (2, kv_heads, capacity, head_dim), q.dtype)
    for name, tensor in zip(("keys", "values"), kv or (), strict=False):
        check_tensor(name, tensor, (batch.num_nodes, kv_heads, head_dim), q.dtype)
    if key_bias is not None:
        check_tensor("the key bias", key_bias, (capacity,), torch.float32)
    kv_end = batch.tree_end if kv else batch.prefix_end
    if heads % kv_heads or kv_cache.stride(2) != head_dim or kv_end > capacity:
        raise ValueError(f"queries of {q.shape} and a cache of {kv_cache.shape} do not fit this batch")
    if kv_cache.stride(0) >= 2**31:  # strides reach the kernel as int32
        raise ValueError(f"one layer's keys must be fewer than 2**31 values, not {kv_cache.stride(0)}")

    group, block_d = heads // kv_heads, max(triton.next_power_of_2(head_dim), 16)
    # Exact fp32 products use no tensor cores and wide heads fill shared memory, so both take small blocks.
    block_n = 32 if q.dtype is torch.float32 or block_d > 128 else 64
    block_m = min(max(triton.next_power_of_2(batch.node_bucket * group), 16), block_n)
    num_blocks = triton.cdiv(batch.node_bucket * group, block_m)
    wanted_splits = triton.cdiv(min_programs, num_blocks * kv_heads * len(batch.spans))
    num_splits = max(min(wanted_splits, batch.prefix_bucket // MIN_SPLIT_ROWS, _MAX_SPLITS), 1)

    num_rows, out = batch.num_nodes * heads, q.new_empty(batch.num_nodes, heads * head_dim)
    partials, lse = out, None
    if num_splits > 1:
        partials = q.new_empty(num_rows, num_splits, head_dim, dtype=torch.float32)
        lse = partials.new_empty(num_rows, num_splits)
    ancestors = batch.ancestors if kv else None
    kv_strides = (*kv[0].stride()[:2], *kv[1].stride()[:2]) if kv else (0, 0, 0, 0)
    with torch.cuda.device_of(q):
        attention_kernel[num_blocks * num_splits, kv_heads, len(batch.spans)](
            *(q, *(kv or (None, None)), kv_cache, key_bias, batch.span_table, ancestors, partials, lse),
            *(*q.stride()[:2], *kv_strides, *kv_cache.stride()[:2]),
            *(0 if ancestors is None else ancestors.shape[1], num_splits, head_dim**-0.5 * _LOG2E.value),
            *(group, head_dim, block_m, block_n, block_d),
            num_warps=8 if block_m * block_d * q.element_size() >= 2**14 else 4,  # or registers would spill
            num_stages=2,
        )
        if num_splits > 1:
            grid = (triton.cdiv(num_rows, 8),)
            merge_splits_kernel[grid](partials, lse, out, num_rows, num_splits, head_dim, 8, block_d)
    return out
