"""KV compaction: one launch moves every request's accepted rows in every layer."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from foretell.kernels.batch import Paths, TreeBatch
from foretell.kernels.triton.checks import check_tensor

_BLOCK_HEADS = 16


@triton.jit(do_not_specialize=["max_path_len", "num_heads", "num_rows"])
def kv_compaction_kernel(
    kv_caches: tl.tensor,  # [num_heads, num_rows, HEAD_DIM], with the key and value heads of all layers
    spans: tl.tensor,  # [requests, 4]
    paths: tl.tensor,  # [requests, max_path_len]
    path_lens: tl.tensor,  # [requests]
    max_path_len: int,
    num_heads: int,
    num_rows: int,
    HEAD_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    request, offs_d = tl.program_id(1), tl.arange(0, BLOCK_D)[None, :]
    head = tl.program_id(0).to(tl.int64) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    root_row = tl.load(spans + 4 * request + 2) + tl.load(spans + 4 * request + 3)
    root = kv_caches + (head * num_rows + root_row) * HEAD_DIM + offs_d
    mask = (head < num_heads) & (offs_d < HEAD_DIM)
    # A row may be both a source and a destination, so one program moves a whole path, in ascending order.
    for depth in range(1, tl.load(path_lens + request)):
        node = tl.load(paths + request * max_path_len + depth)
        if node != depth:
            row = tl.load(root + node * HEAD_DIM, mask)
            tl.debug_barrier()  # every thread has read a row before any thread writes over it
            tl.store(root + depth * HEAD_DIM, row, mask)


def compact(kv_caches: Tensor, batch: TreeBatch, paths: Paths) -> None:
    (*_, num_rows, head_dim), requests, max_path_len = kv_caches.shape, len(batch.spans), batch.max_depth + 1
    check_tensor("paths", paths.nodes, (requests, max_path_len))
    check_tensor("path lengths", paths.lengths, (requests,))
    if not kv_caches.is_contiguous() or not paths.nodes.is_contiguous() or batch.tree_end > num_rows:
        raise ValueError(f"expected contiguous paths, and contiguous caches of {batch.tree_end} rows or more")
    num_heads = kv_caches.numel() // (num_rows * head_dim)
    with torch.cuda.device_of(kv_caches):
        kv_compaction_kernel[triton.cdiv(num_heads, _BLOCK_HEADS), requests](
            *(kv_caches, batch.span_table, *paths, max_path_len, num_heads, num_rows),
            *(head_dim, _BLOCK_HEADS, triton.next_power_of_2(head_dim)),
        )
