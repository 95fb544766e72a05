"""Exact acceptance. The logits are read once, in slices of the vocabulary, so a small batch fills a GPU."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from foretell.kernels.acceptance import Paths, Sampling
from foretell.kernels.batch import TreeBatch
from foretell.kernels.triton.checks import check_per_node, check_rows
from foretell.kernels.triton.noise import gumbel
from foretell.kernels.triton.summary import (
    CUTOFF,
    FIELDS,
    KEPT_TOTAL,
    TEMPERATURE,
    TOP,
    TOTAL,
    begin_summaries,
    emit,
    key_of,
)
from foretell.kernels.triton.truncation import truncate
from foretell.kernels.triton.walk import empty_paths, node_lanes, walk

_SLICE = 2048


@triton.jit
def scan_slices(
    logits: tl.tensor,  # [nodes, vocabulary]
    summaries: tl.tensor,  # [nodes, FIELDS]
    parts: tl.tensor,  # [nodes, 5, slices]: best score, its token, highest logit, total, kept total
    stride: int,
    vocabulary: int,
    SLICE: tl.constexpr,
) -> None:
    node, slices = tl.program_id(0).to(tl.int64), tl.num_programs(1)
    token, summary = tl.program_id(1) * SLICE + tl.arange(0, SLICE), summaries + node * FIELDS
    x = tl.load(logits + node * stride + token, token < vocabulary, -float("inf")).to(tl.float32)
    top = tl.maximum(tl.max(x, 0), -1e30)  # a whole slice may be banned
    total = tl.sum(tl.exp(x - top), 0)
    scores, kept_total, temperature = x, total, tl.load(summary + TEMPERATURE)
    if temperature > 0:
        kept = tl.where(x >= tl.load(summary + CUTOFF), x, -float("inf"))
        kept_total = tl.sum(tl.exp((kept - top) / temperature), 0)
        scores = kept + temperature * gumbel(key_of(summary), token)
    best = tl.max(scores, 0)
    # Of equals the first. NaN equals nothing, and must still give a token of the vocabulary.
    winner = tl.min(tl.where(scores == best, token, vocabulary - 1), 0)
    part = parts + node * 5 * slices + tl.program_id(1)
    tl.store(part, best)
    tl.store(part + slices, tl.minimum(winner, vocabulary - 1).to(tl.float32))
    tl.store(part + 2 * slices, top)
    tl.store(part + 3 * slices, total)
    tl.store(part + 4 * slices, kept_total)


@triton.jit
def merge_slices(
    logits: tl.tensor,  # [nodes, vocabulary]
    summaries: tl.tensor,  # [nodes, FIELDS]
    parts: tl.tensor,  # [nodes, 5, slices]
    picks: tl.tensor,  # [nodes]
    logprobs: tl.tensor,  # [nodes]
    stride: int,
    vocabulary: int,
    slices: int,
    SLICES: tl.constexpr,
) -> None:
    node, index = tl.program_id(0).to(tl.int64), tl.arange(0, SLICES)
    part, real, summary = parts + node * 5 * slices + index, index < slices, summaries + node * FIELDS
    scores, winners = tl.load(part, real, -float("inf")), tl.load(part + slices, real, 0.0).to(tl.int32)
    pick = tl.min(tl.where(real & (scores == tl.max(scores, 0)), winners, vocabulary - 1), 0)
    tops = tl.load(part + 2 * slices, real, -float("inf"))
    top, temperature = tl.max(tops, 0), tl.load(summary + TEMPERATURE)
    fades = tl.exp((tops - top) / tl.where(temperature > 0, temperature, 1.0))
    tl.store(summary + TOP, top)
    tl.store(summary + TOTAL, tl.sum(tl.load(part + 3 * slices, real, 0.0) * tl.exp(tops - top), 0))
    tl.store(summary + KEPT_TOTAL, tl.sum(tl.load(part + 4 * slices, real, 0.0) * fades, 0))
    tl.debug_barrier()  # `emit` reads the summary back
    emit(logits + node * stride, summary, picks + node, logprobs + node, pick)


def summarize(
    logits: Tensor, batch: TreeBatch, samplings: Sequence[Sampling]
) -> tuple[Tensor, Tensor, Tensor]:
    """The results of `pick_tokens`, and each node's finished summary."""
    nodes, vocabulary, stride = batch.nodes, logits.shape[-1], logits.stride(0)
    check_rows("logits", logits, (nodes, vocabulary), logits.dtype)
    summaries = begin_summaries(batch, samplings, vocabulary)
    if any(sampling.truncates for sampling in samplings):
        truncate(logits, summaries)
    slices = triton.cdiv(vocabulary, _SLICE)
    parts, logprobs = summaries.new_empty(nodes, 5, slices), summaries.new_empty(nodes)
    picks = summaries.new_empty(nodes, dtype=torch.int32)
    scan_slices[nodes, slices](logits, summaries, parts, stride, vocabulary, _SLICE, num_warps=8)
    merge_slices[(nodes,)](
        *(logits, summaries, parts, picks, logprobs),
        *(stride, vocabulary, slices, triton.next_power_of_2(slices)),
        num_warps=1,
    )
    return picks, logprobs, summaries


def pick_tokens(logits: Tensor, batch: TreeBatch, samplings: Sequence[Sampling]) -> tuple[Tensor, Tensor]:
    return summarize(logits, batch, samplings)[:2]


def accept_exact(tokens: Tensor, picks: Tensor, batch: TreeBatch) -> Paths:
    check_per_node("tokens", tokens, batch)
    check_per_node("picks", picks, batch)
    paths = empty_paths(batch)
    walk[(len(batch.spans),)](
        *(tokens, picks, batch.parents, batch.span_table, *paths, paths.nodes.shape[1]),
        *(None, None, None, None, 0, 0, 0, node_lanes(batch)),
    )
    return paths
