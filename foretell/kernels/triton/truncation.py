"""Top-k and top-p without a sort: each is a cutoff on the logits, found four bits at a time.

A round needs the sums of the round before, so splitting the vocabulary would take a launch for each round.
One program serves a node instead, and only requests that truncate pay for it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from foretell.kernels.triton.summary import CUTOFF, FIELDS, TEMPERATURE, TOP_K, TOP_P

# Enough four-bit digits of an fp32 to tell any two values of the type apart.
_DIGITS = {torch.bfloat16: 4, torch.float16: 5, torch.float32: 8}


@triton.jit
def _value(rank: tl.tensor) -> tl.tensor:
    """The fp32 at this place (int64, below 2**32) in the order of all bit patterns, and at least -inf."""
    rank = tl.maximum(rank, 0x007FFFFF)
    pattern = tl.where(rank >> 31 != 0, rank & 0x7FFFFFFF, ~rank)
    return pattern.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _search(
    row: tl.tensor,
    vocabulary: int,
    goal: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    BY_MASS: tl.constexpr,
    DIGITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest cutoff that keeps `goal` tokens, or that much mass."""
    digits, found = tl.arange(0, 16).to(tl.int64), tl.full([], 0, tl.int64)
    for place in range(DIGITS):
        ranks = found + (digits << (28 - 4 * place))
        cutoffs, kept = _value(ranks), tl.full([16, BLOCK], 0.0, tl.float32)
        for begin in range(0, vocabulary, BLOCK):
            token = begin + tl.arange(0, BLOCK)
            x = tl.load(row + token, token < vocabulary, -float("inf")).to(tl.float32)[None, :]
            weight = tl.exp((x - top) / temperature) if BY_MASS else 1.0
            kept += tl.where(x >= cutoffs[:, None], weight, 0.0)
        found = tl.max(tl.where(tl.sum(kept, 1) >= goal, ranks, found), 0)
    return _value(found)


@triton.jit
def find_cutoffs(
    logits: tl.tensor,  # [nodes, vocabulary]
    summaries: tl.tensor,  # [nodes, FIELDS]
    stride: int,
    vocabulary: int,
    DIGITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    node = tl.program_id(0).to(tl.int64)
    row, summary = logits + node * stride, summaries + node * FIELDS
    temperature, top_k, top_p = (
        tl.load(summary + TEMPERATURE),
        tl.load(summary + TOP_K),
        tl.load(summary + TOP_P),
    )
    cutoff = tl.full([], -float("inf"), tl.float32)
    if top_k > 0:
        cutoff = _search(row, vocabulary, top_k, 0.0, 1.0, False, DIGITS, BLOCK)
    if (temperature > 0) & (top_p < 1):
        # Each lane keeps its own maximum and sum, so that the loop holds no reduction.
        tops, sums = tl.full([BLOCK], -1e30, tl.float32), tl.full([BLOCK], 0.0, tl.float32)
        for begin in range(0, vocabulary, BLOCK):
            token = begin + tl.arange(0, BLOCK)
            x = tl.load(row + token, token < vocabulary, -float("inf")).to(tl.float32)
            x = tl.where(x >= cutoff, x, -float("inf"))
            raised = tl.maximum(tops, x)
            sums = sums * tl.exp((tops - raised) / temperature) + tl.exp((x - raised) / temperature)
            tops = raised
        top = tl.max(tops, 0)
        goal = tl.maximum(top_p * tl.sum(sums * tl.exp((tops - top) / temperature), 0), 1e-30)
        cutoff = tl.maximum(cutoff, _search(row, vocabulary, goal, top, temperature, True, DIGITS, BLOCK))
    tl.store(summary + CUTOFF, cutoff)


def truncate(logits: Tensor, summaries: Tensor) -> None:
    """Write each node's cutoff into its summary."""
    nodes, vocabulary = logits.shape
    find_cutoffs[(nodes,)](
        logits, summaries, logits.stride(0), vocabulary, _DIGITS[logits.dtype], 2048, num_warps=16
    )
