"""The walk of exact and tolerance acceptance: one program a request, in which all nodes climb to the root."""

import triton
import triton.language as tl

from foretell.kernels.acceptance import Paths
from foretell.kernels.batch import TreeBatch
from foretell.kernels.triton.summary import FIELDS, emit


def empty_paths(batch: TreeBatch) -> Paths:
    requests, like = len(batch.spans), batch.span_table
    return Paths(like.new_empty(requests, batch.max_depth + 1), like.new_empty(requests))


def node_lanes(batch: TreeBatch) -> int:
    """A tile that holds any request's nodes. Drafts of every usual size share one compiled kernel."""
    return max(batch.node_bucket, 128)


@triton.jit
def close_path(path: tl.tensor, length: tl.tensor, depth: tl.tensor, width: int, NODES: tl.constexpr) -> None:
    """Write the root, the padding and the length of a path whose last node is at `depth`."""
    place = tl.arange(0, NODES)
    tl.store(path + place, tl.where(place == 0, 0, -1), (place == 0) | ((place > depth) & (place < width)))
    tl.store(length, depth + 1)


@triton.jit(do_not_specialize=["width", "low", "high"])
def walk(
    tokens: tl.tensor,  # [nodes]
    picks: tl.tensor,  # [nodes]
    parents: tl.tensor,  # [nodes]
    spans: tl.tensor,  # [requests, 4]
    paths: tl.tensor,  # [requests, width]
    lengths: tl.tensor,  # [requests]
    width: int,
    tolerances: tl.tensor,  # [nodes]. Under exact acceptance it is None, and nothing below it is read
    logits: tl.tensor,  # [nodes, vocabulary]
    summaries: tl.tensor,  # [nodes, FIELDS]
    logprobs: tl.tensor,  # [nodes]
    stride: int,
    low: int,
    high: int,
    NODES: tl.constexpr,
) -> None:
    request, node = tl.program_id(0), tl.arange(0, NODES)
    first, nodes = tl.load(spans + 4 * request), tl.load(spans + 4 * request + 1)
    passed, climber = node < nodes, node
    depths, errors = tl.full([NODES], 0, tl.int32), tl.full([NODES], 0, tl.int32)
    for _ in range(width - 1):
        climbing = passed & (climber > 0)
        parent = tl.load(parents + first + climber, climbing, 0)
        token, pick = (
            tl.load(tokens + first + climber, climbing, 0),
            tl.load(picks + first + parent, climbing, 0),
        )
        error = tl.abs(token - pick)
        near = error == 0
        if tolerances is not None:
            binned = (tl.minimum(token, pick) >= low) & (tl.maximum(token, pick) < high)
            near |= binned & (error <= tl.load(tolerances + first + climber, climbing, 0))
        passed, climber = passed & near, parent
        depths, errors = depths + climbing.to(tl.int32), errors + error

    depth = tl.max(tl.where(passed, depths, 0), 0)
    passed &= depths == depth
    passed &= errors == tl.min(tl.where(passed, errors, 0x7FFFFFFF), 0)
    last = tl.min(tl.where(passed, node, NODES), 0)
    close_path(paths + request * width, lengths + request, depth, width, NODES)
    for step in range(depth):
        tl.store(paths + request * width + depth - step, last)
        above = tl.load(parents + first + last)
        if tolerances is not None:
            at, drafted = (first + above).to(tl.int64), tl.load(tokens + first + last)
            emit(logits + at * stride, summaries + at * FIELDS, picks + at, logprobs + at, drafted)
        last = above
