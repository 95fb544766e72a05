"""Exact and tolerance acceptance. One program serves a request, and checks all paths to the root at once."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from foretell.kernels.batch import Accepted, Paths, TreeBatch
from foretell.kernels.torch.sampling import Sampling
from foretell.kernels.torch.verify_tree import check_tolerances
from foretell.kernels.triton.checks import check_tensor
from foretell.kernels.triton.sampling import NUM_STATS, sample, store_token


def empty_paths(batch: TreeBatch) -> Paths:
    requests, like = len(batch.spans), batch.span_table
    return Paths(like.new_empty(requests, batch.max_depth + 1), like.new_empty(requests))


def node_block(batch: TreeBatch) -> int:
    """A block size that holds any request's nodes. Drafts of every usual size share one compiled kernel."""
    return max(batch.node_bucket, 128)


@triton.jit
def finish_path(path: tl.tensor, length: tl.tensor, depth: tl.tensor, size: int, BLOCK: tl.constexpr) -> None:
    """Write the root, the padding up to `size`, and the length of a path whose last node is at `depth`."""
    index = tl.arange(0, BLOCK)
    tl.store(path + index, tl.where(index == 0, 0, -1), (index == 0) | ((index > depth) & (index < size)))
    tl.store(length, depth + 1)


@triton.jit(
    do_not_specialize=["max_path_len", "stride", "bins_start", "bins_stop"],
    do_not_specialize_on_alignment=["logits", "tokens"],
)
def verify_tree_kernel(
    tokens: tl.tensor,  # [nodes]
    picks: tl.tensor,  # [nodes]
    parents: tl.tensor,  # [nodes]
    spans: tl.tensor,  # [requests, 4]
    paths: tl.tensor,  # [requests, max_path_len]
    path_lens: tl.tensor,  # [requests]
    max_path_len: int,
    tolerances: tl.tensor,  # [nodes]. Under exact acceptance it is None, and the next six are not read
    logits: tl.tensor,  # [nodes, vocab_size]
    all_stats: tl.tensor,  # [nodes, NUM_STATS]
    logprobs: tl.tensor,  # [nodes]
    stride: int,
    bins_start: int,
    bins_stop: int,
    BLOCK_NODES: tl.constexpr,
) -> None:
    request, node = tl.program_id(0), tl.arange(0, BLOCK_NODES)
    node_start, num_nodes = tl.load(spans + 4 * request), tl.load(spans + 4 * request + 1)
    # Each lane climbs from its own node to the root, and stays accepted while every token on the way matches.
    accepted, ancestor = node < num_nodes, node
    depths, errors = tl.full([BLOCK_NODES], 0, tl.int32), tl.full([BLOCK_NODES], 0, tl.int32)
    for _ in range(max_path_len - 1):
        active = accepted & (ancestor > 0)
        parent = tl.load(parents + node_start + ancestor, active, 0)
        draft = tl.load(tokens + node_start + ancestor, active, 0)
        target = tl.load(picks + node_start + parent, active, 0)
        error = tl.abs(draft - target)
        matches = error == 0
        if tolerances is not None:
            in_bins = (tl.minimum(draft, target) >= bins_start) & (tl.maximum(draft, target) < bins_stop)
            matches |= in_bins & (error <= tl.load(tolerances + node_start + ancestor, active, 0))
        accepted, ancestor = accepted & matches, parent
        depths, errors = depths + active.to(tl.int32), errors + error

    depth = tl.max(tl.where(accepted, depths, 0), 0)
    accepted &= depths == depth
    accepted &= errors == tl.min(tl.where(accepted, errors, 0x7FFFFFFF), 0)
    leaf = tl.min(tl.where(accepted, node, BLOCK_NODES), 0)
    finish_path(paths + request * max_path_len, path_lens + request, depth, max_path_len, BLOCK_NODES)
    for step in range(depth):
        tl.store(paths + request * max_path_len + depth - step, leaf)
        leaf_parent = tl.load(parents + node_start + leaf)
        if tolerances is not None:
            i, token = (node_start + leaf_parent).to(tl.int64), tl.load(tokens + node_start + leaf)
            store_token(logits + i * stride, all_stats + i * NUM_STATS, picks + i, logprobs + i, token)
        leaf = leaf_parent


def _launch(tokens: Tensor, picks: Tensor, batch: TreeBatch, *tolerance_args: Tensor | int | None) -> Paths:
    check_tensor("tokens", tokens, (batch.num_nodes,))
    check_tensor("picks", picks, (batch.num_nodes,))
    paths = empty_paths(batch)
    with torch.cuda.device_of(tokens):
        verify_tree_kernel[(len(batch.spans),)](
            *(tokens, picks, batch.parents, batch.span_table, *paths, paths.nodes.shape[1]),
            *(*tolerance_args, node_block(batch)),
        )
    return paths


def accept_exact(tokens: Tensor, picks: Tensor, batch: TreeBatch) -> Paths:
    return _launch(tokens, picks, batch, None, None, None, None, 0, 0, 0)


def accept_tolerance(
    logits: Tensor,
    tokens: Tensor,
    batch: TreeBatch,
    samplings: Sequence[Sampling],
    tolerances: Tensor,
    bins: range,
) -> Accepted:
    check_tolerances(tolerances, bins, logits)
    check_tensor("tolerances", tolerances, (batch.num_nodes,))
    picks, logprobs, stats = sample(logits, batch, samplings)
    tolerance_args = tolerances, logits, stats, logprobs, logits.stride(0), bins.start, bins.stop
    return Accepted(_launch(tokens, picks, batch, *tolerance_args), picks, logprobs)
