"""KV compaction: one launch moves every request's accepted rows in every layer."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from foretell.kernels.acceptance import Paths
from foretell.kernels.batch import TreeBatch
from foretell.kernels.triton.checks import check_rows

_PLANES = 16


@triton.jit(do_not_specialize=["width"])
def move_rows(
    caches: tl.tensor,  # [planes, rows, SIZE], where a plane is the keys or values of one head in one layer
    spans: tl.tensor,  # [requests, 4]
    paths: tl.tensor,  # [requests, width]
    lengths: tl.tensor,  # [requests]
    width: int,
    planes: int,
    rows: int,
    SIZE: tl.constexpr,
    PLANES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    request, column = tl.program_id(1), tl.arange(0, WIDTH)[None, :]
    plane = tl.program_id(0).to(tl.int64) * PLANES + tl.arange(0, PLANES)[:, None]
    root = tl.load(spans + 4 * request + 2) + tl.load(spans + 4 * request + 3)
    base, real = caches + (plane * rows + root) * SIZE + column, (plane < planes) & (column < SIZE)
    # A row may be both a source and a destination, so a path is never spread over programs, and it ascends.
    for depth in range(1, tl.load(lengths + request)):
        node = tl.load(paths + request * width + depth)
        if node != depth:
            moved = tl.load(base + node * SIZE, real)
            tl.debug_barrier()  # every thread has read a row before any thread writes over it
            tl.store(base + depth * SIZE, moved, real)


def compact(caches: Tensor, batch: TreeBatch, paths: Paths) -> None:
    (*_, rows, size), requests, width = caches.shape, len(batch.spans), batch.max_depth + 1
    check_rows("paths", paths.nodes, (requests, width), torch.int32)
    check_rows("path lengths", paths.lengths, (requests,), torch.int32)
    if not caches.is_contiguous() or not paths.nodes.is_contiguous() or batch.tree_end > rows:
        raise ValueError(f"expected contiguous paths, and contiguous caches of {batch.tree_end} rows or more")
    planes = caches.numel() // (rows * size)
    move_rows[triton.cdiv(planes, _PLANES), requests](
        *(caches, batch.span_table, *paths, width, planes, rows),
        *(size, _PLANES, triton.next_power_of_2(size)),
    )
