"""p/q rejection sampling. One program walks a request's tree, and reads whole rows only after a rejection."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from foretell.kernels.acceptance import Accepted, Sampling
from foretell.kernels.batch import TreeBatch
from foretell.kernels.rejection import Proposals, check_proposals
from foretell.kernels.triton.acceptance import summarize
from foretell.kernels.triton.checks import check_per_node
from foretell.kernels.triton.noise import SPARE, bits, gumbel, uniform
from foretell.kernels.triton.summary import FIELDS, chance, emit, key_of
from foretell.kernels.triton.walk import close_path, empty_paths, node_lanes

SCAN = 4096
"""Tokens that one program reads at a time."""


@triton.jit
def draw_residual(
    row: tl.tensor,
    summary: tl.tensor,
    q: tl.tensor,
    spent: tl.tensor,
    key: tl.tensor,
    vocabulary: int,
    SCAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A draw from max(p - spent * q, 0), and the sum of that. With no `q`, a draw from p."""
    sums, best = tl.full([SCAN], 0.0, tl.float32), tl.full([SCAN], -float("inf"), tl.float32)
    winners = tl.full([SCAN], 0, tl.int32)
    for begin in range(0, vocabulary, SCAN):
        token = begin + tl.arange(0, SCAN)
        residual = chance(row, summary, token, token < vocabulary)
        if q is not None:
            residual = tl.maximum(residual - spent * tl.load(q + token, token < vocabulary, 0.0), 0.0)
        scores = tl.log(tl.where(residual > 0, residual, 1.0)) + gumbel(key, token)
        better = (residual > 0) & (scores > best)
        sums, best, winners = (
            sums + residual,
            tl.where(better, scores, best),
            tl.where(better, token, winners),
        )
    return tl.min(tl.where(best == tl.max(best, 0), winners, vocabulary - 1), 0), tl.sum(sums, 0)


@triton.jit(do_not_specialize=["width"])
def descend_rejection(
    logits: tl.tensor,  # [nodes, vocabulary]
    summaries: tl.tensor,  # [nodes, FIELDS]
    qs: tl.tensor,  # [any, vocabulary]
    q_rows: tl.tensor,  # [nodes]: each node's row of `qs`, or -1
    tokens: tl.tensor,  # [nodes]
    parents: tl.tensor,  # [nodes]
    spans: tl.tensor,  # [requests, 4]
    picks: tl.tensor,  # [nodes]
    logprobs: tl.tensor,  # [nodes]
    paths: tl.tensor,  # [requests, width]
    lengths: tl.tensor,  # [requests]
    width: int,
    stride: int,
    vocabulary: int,
    NODES: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    request, lane = tl.program_id(0), tl.arange(0, NODES)
    first, nodes = tl.load(spans + 4 * request), tl.load(spans + 4 * request + 1)
    drafted = tl.load(tokens + first + lane, lane < nodes, -1)
    above = tl.load(parents + first + lane, (drafted >= 0) & (drafted < vocabulary), -1)
    node, depth, place, spent, left = 0, 0, 0, 0.0, 1.0
    child = tl.min(tl.where(above == 0, lane, NODES), 0)
    while child < NODES:
        at, token = (first + node).to(tl.int64), tl.load(tokens + first + child)
        row, summary, q_row = logits + at * stride, summaries + at * FIELDS, tl.load(q_rows + at)
        if q_row < 0:
            accepted = token == tl.load(picks + at)
        else:
            q, key = qs + q_row.to(tl.int64) * vocabulary, key_of(summary)
            bar = (spent + uniform(key, place + 1 + SPARE) * left) * tl.load(q + token)
            accepted = bar < chance(row, summary, token, token >= 0)
            if not accepted:
                spent += left
                token, left = draw_residual(row, summary, q, spent, bits(key, SPARE), vocabulary, SCAN)
            if accepted | (left > 0):
                emit(row, summary, picks + at, logprobs + at, token)
        if accepted:
            node, depth = child, depth + 1
            tl.store(paths + request * width + depth, child)
        place = tl.where(accepted, 0, place + 1)
        spent, left = tl.where(accepted, 0.0, spent), tl.where(accepted, 1.0, left)
        # The next sibling, or the first child of the node just accepted: either comes after `child`.
        child = tl.min(tl.where((above == node) & (lane > child), lane, NODES), 0)
    close_path(paths + request * width, lengths + request, depth, width, NODES)


def stack_proposals(proposals: Proposals, batch: TreeBatch) -> tuple[Tensor, Tensor]:
    """The distributions as rows of one tensor, and int32 [nodes]: each node's row, or -1."""
    rows = np.full(batch.nodes, -1, dtype=np.int32)
    rows[list(proposals)] = np.arange(len(proposals))
    qs = torch.stack(list(proposals.values())) if proposals else torch.empty(1, device=batch.device)
    return qs, torch.from_numpy(rows).to(batch.device, non_blocking=True)


def accept_rejection(
    logits: Tensor, tokens: Tensor, batch: TreeBatch, samplings: Sequence[Sampling], proposals: Proposals
) -> Accepted:
    check_proposals(logits, samplings, proposals)
    check_per_node("tokens", tokens, batch)
    picks, logprobs, summaries = summarize(logits, batch, samplings)
    paths = empty_paths(batch)
    descend_rejection[(len(batch.spans),)](
        *(logits, summaries, *stack_proposals(proposals, batch), tokens, batch.parents, batch.span_table),
        *(picks, logprobs, *paths, paths.nodes.shape[1], logits.stride(0), logits.shape[1]),
        *(node_lanes(batch), SCAN),
        num_warps=16,
    )
    return Accepted(paths, picks, logprobs)
