"""Sampling at every node. The vocabulary is split among programs, so that a small batch fills a GPU.

No probabilities are stored. Each node has a row of softmax statistics instead, from which a later kernel
computes the probability of any token.

Top-k and top-p are cutoffs on the logits, found by a radix search and not a sort. Each round of the search
needs the sums of the round before, so one program serves a whole node, and only if its request has a cutoff.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from foretell.kernels import rng
from foretell.kernels.batch import TreeBatch
from foretell.kernels.torch.sampling import Sampling
from foretell.kernels.triton.checks import check_tensor
from foretell.kernels.triton.rng import gumbel

NUM_STATS = tl.constexpr(8)
# The statistics that the host writes. The random key is 32 bits stored in a float's place.
KEY, TEMPERATURE, TOP_K, TOP_P = map(tl.constexpr, range(4))
# Those that the kernels write: the lowest logit that top-k and top-p keep, the highest logit, the sum of
# exp(logit - MAX_LOGIT), and that sum over the kept tokens at the node's temperature.
CUTOFF, MAX_LOGIT, SUM_EXP, KEPT_SUM_EXP = map(tl.constexpr, range(4, 8))

_BLOCK = 2048
_MIN_REDUCED_BLOCKS = 256  # so that vocabularies of up to half a million share one compiled kernel
# How many four-bit digits of an fp32 tell any two values of the type apart.
_RADIX_DIGITS = {torch.bfloat16: 4, torch.float16: 5, torch.float32: 8}


@triton.jit
def load_key(stats: tl.tensor) -> tl.tensor:
    return tl.load(stats + KEY).to(tl.uint32, bitcast=True)


@triton.jit
def load_probs(row: tl.tensor, stats: tl.tensor, tokens: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The probabilities of `tokens`, from one node's row of logits. They are 0 where `mask` is false."""
    x = tl.load(row + tokens, mask, -float("inf")).to(tl.float32)
    weight = tl.exp((x - tl.load(stats + MAX_LOGIT)) / tl.load(stats + TEMPERATURE))
    return tl.where(x >= tl.load(stats + CUTOFF), weight / tl.load(stats + KEPT_SUM_EXP), 0.0)


@triton.jit
def store_token(row: tl.tensor, stats: tl.tensor, out: tl.tensor, logp: tl.tensor, token: tl.tensor) -> None:
    """Store the token after one node at `out`, and its log-probability at `logp`."""
    x = tl.load(row + token).to(tl.float32)
    tl.store(out, token)
    tl.store(logp, x - tl.load(stats + MAX_LOGIT) - tl.log(tl.load(stats + SUM_EXP)))


@triton.jit
def _rank_to_float(rank: tl.tensor) -> tl.tensor:
    """The fp32 at this rank (int64, below 2**32) in the order of all bit patterns, and at least -inf."""
    rank = tl.maximum(rank, 0x007FFFFF)
    bits = tl.where(rank >> 31 != 0, rank & 0x7FFFFFFF, ~rank)
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _radix_search(
    row: tl.tensor,
    vocab_size: int,
    goal: tl.tensor,
    max_logit: tl.tensor,
    temperature: tl.tensor,
    BY_MASS: tl.constexpr,
    DIGITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest cutoff that keeps `goal` tokens, or that much probability mass. A round finds four bits."""
    digits, found = tl.arange(0, 16).to(tl.int64), tl.full([], 0, tl.int64)
    for digit in range(DIGITS):
        ranks = found + (digits << (28 - 4 * digit))
        cutoffs, kept = _rank_to_float(ranks), tl.full([16, BLOCK], 0.0, tl.float32)
        for begin in range(0, vocab_size, BLOCK):
            token = begin + tl.arange(0, BLOCK)
            x = tl.load(row + token, token < vocab_size, -float("inf")).to(tl.float32)[None, :]
            weight = tl.exp((x - max_logit) / temperature) if BY_MASS else 1.0
            kept += tl.where(x >= cutoffs[:, None], weight, 0.0)
        found = tl.max(tl.where(tl.sum(kept, 1) >= goal, ranks, found), 0)
    return _rank_to_float(found)


@triton.jit(do_not_specialize=["stride", "vocab_size"], do_not_specialize_on_alignment=["logits"])
def top_k_top_p_kernel(
    logits: tl.tensor,  # [nodes, vocab_size]
    all_stats: tl.tensor,  # [nodes, NUM_STATS]
    stride: int,
    vocab_size: int,
    DIGITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    node = tl.program_id(0).to(tl.int64)
    row, stats = logits + node * stride, all_stats + node * NUM_STATS
    temperature, top_k, top_p = tl.load(stats + TEMPERATURE), tl.load(stats + TOP_K), tl.load(stats + TOP_P)
    cutoff = tl.full([], -float("inf"), tl.float32)
    if top_k > 0:
        cutoff = _radix_search(row, vocab_size, top_k, 0.0, 1.0, False, DIGITS, BLOCK)
    if (temperature > 0) & (top_p < 1):
        # Each lane keeps its own maximum and sum, so that the loop holds no reduction.
        maxes, sums = tl.full([BLOCK], -1e30, tl.float32), tl.full([BLOCK], 0.0, tl.float32)
        for begin in range(0, vocab_size, BLOCK):
            token = begin + tl.arange(0, BLOCK)
            x = tl.load(row + token, token < vocab_size, -float("inf")).to(tl.float32)
            x = tl.where(x >= cutoff, x, -float("inf"))
            new_maxes = tl.maximum(maxes, x)
            sums = sums * tl.exp((maxes - new_maxes) / temperature) + tl.exp((x - new_maxes) / temperature)
            maxes = new_maxes
        max_logit = tl.max(maxes, 0)
        mass = tl.maximum(top_p * tl.sum(sums * tl.exp((maxes - max_logit) / temperature), 0), 1e-30)
        top_p_cutoff = _radix_search(row, vocab_size, mass, max_logit, temperature, True, DIGITS, BLOCK)
        cutoff = tl.maximum(cutoff, top_p_cutoff)
    tl.store(stats + CUTOFF, cutoff)


@triton.jit(do_not_specialize=["stride", "vocab_size"], do_not_specialize_on_alignment=["logits"])
def sample_blocks_kernel(
    logits: tl.tensor,  # [nodes, vocab_size]
    all_stats: tl.tensor,  # [nodes, NUM_STATS]
    partials: tl.tensor,  # [nodes, 5, blocks]: best score, its token, MAX_LOGIT, SUM_EXP, KEPT_SUM_EXP
    stride: int,
    vocab_size: int,
    BLOCK: tl.constexpr,
) -> None:
    node, num_blocks = tl.program_id(0).to(tl.int64), tl.num_programs(1)
    token, stats = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), all_stats + node * NUM_STATS
    x = tl.load(logits + node * stride + token, token < vocab_size, -float("inf")).to(tl.float32)
    max_logit = tl.maximum(tl.max(x, 0), -1e30)  # a whole block may be -inf
    sum_exp = tl.sum(tl.exp(x - max_logit), 0)
    scores, kept_sum_exp, temperature = x, sum_exp, tl.load(stats + TEMPERATURE)
    if temperature > 0:
        kept = tl.where(x >= tl.load(stats + CUTOFF), x, -float("inf"))
        kept_sum_exp = tl.sum(tl.exp((kept - max_logit) / temperature), 0)
        scores = kept + temperature * gumbel(load_key(stats), token)
    best_score = tl.max(scores, 0)
    # Ties go to the first token. NaN equals nothing, and must still give a token of the vocabulary.
    best_token = tl.min(tl.where(scores == best_score, token, vocab_size - 1), 0)
    partial = partials + node * 5 * num_blocks + tl.program_id(1)
    tl.store(partial, best_score)
    tl.store(partial + num_blocks, tl.minimum(best_token, vocab_size - 1).to(tl.float32))
    tl.store(partial + 2 * num_blocks, max_logit)
    tl.store(partial + 3 * num_blocks, sum_exp)
    tl.store(partial + 4 * num_blocks, kept_sum_exp)


@triton.jit(
    do_not_specialize=["stride", "vocab_size", "num_blocks"], do_not_specialize_on_alignment=["logits"]
)
def sample_reduce_kernel(
    logits: tl.tensor,  # [nodes, vocab_size]
    all_stats: tl.tensor,  # [nodes, NUM_STATS]
    partials: tl.tensor,  # [nodes, 5, num_blocks]
    picks: tl.tensor,  # [nodes]
    logprobs: tl.tensor,  # [nodes]
    stride: int,
    vocab_size: int,
    num_blocks: int,
    BLOCK: tl.constexpr,
) -> None:
    node, block = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    partial, stats = partials + node * 5 * num_blocks + block, all_stats + node * NUM_STATS
    mask = block < num_blocks
    scores, tokens = tl.load(partial, mask, -float("inf")), tl.load(partial + num_blocks, mask, 0.0)
    token = tl.min(tl.where(mask & (scores == tl.max(scores, 0)), tokens.to(tl.int32), vocab_size - 1), 0)
    maxes = tl.load(partial + 2 * num_blocks, mask, -float("inf"))
    max_logit, temperature = tl.max(maxes, 0), tl.load(stats + TEMPERATURE)
    scales = tl.exp(maxes - max_logit)
    kept_scales = tl.exp((maxes - max_logit) / tl.where(temperature > 0, temperature, 1.0))
    tl.store(stats + MAX_LOGIT, max_logit)
    tl.store(stats + SUM_EXP, tl.sum(tl.load(partial + 3 * num_blocks, mask, 0.0) * scales, 0))
    tl.store(stats + KEPT_SUM_EXP, tl.sum(tl.load(partial + 4 * num_blocks, mask, 0.0) * kept_scales, 0))
    tl.debug_barrier()  # `store_token` reads the statistics back
    store_token(logits + node * stride, stats, picks + node, logprobs + node, token)


def sample(logits: Tensor, batch: TreeBatch, samplings: Sequence[Sampling]) -> tuple[Tensor, Tensor, Tensor]:
    """The results of `pick_tokens`, and each node's softmax statistics as fp32 [nodes, NUM_STATS]."""
    num_nodes, vocab_size, stride = batch.num_nodes, logits.shape[-1], logits.stride(0)
    check_tensor("logits", logits, (num_nodes, vocab_size), logits.dtype)
    host_stats = np.zeros((num_nodes, NUM_STATS.value), dtype=np.float32)
    host_stats[:, CUTOFF.value] = -np.inf
    for span, sampling in zip(batch.spans, samplings, strict=True):
        if sampling.temperature > 0:
            nodes, top_k = span.node_slice, sampling.top_k if sampling.top_k < vocab_size else 0
            keys = [rng.position_key(sampling.seed, span.prefix_len + depth) for depth in batch.depths[nodes]]
            host_stats.view(np.uint32)[nodes, KEY.value] = keys
            host_stats[nodes, TEMPERATURE.value : CUTOFF.value] = sampling.temperature, top_k, sampling.top_p
    stats = torch.from_numpy(host_stats).to(batch.device, non_blocking=True)

    num_blocks = triton.cdiv(vocab_size, _BLOCK)
    partials, logprobs = stats.new_empty(num_nodes, 5, num_blocks), stats.new_empty(num_nodes)
    picks = stats.new_empty(num_nodes, dtype=torch.int32)
    with torch.cuda.device_of(logits):
        if any(s.temperature > 0 and (s.top_k > 0 or s.top_p < 1) for s in samplings):
            digits = _RADIX_DIGITS[logits.dtype]
            top_k_top_p_kernel[(num_nodes,)](logits, stats, stride, vocab_size, digits, _BLOCK, num_warps=16)
        grid = num_nodes, num_blocks
        sample_blocks_kernel[grid](logits, stats, partials, stride, vocab_size, _BLOCK, num_warps=8)
        sample_reduce_kernel[(num_nodes,)](
            *(logits, stats, partials, picks, logprobs),
            *(stride, vocab_size, num_blocks, max(triton.next_power_of_2(num_blocks), _MIN_REDUCED_BLOCKS)),
            num_warps=1,
        )
    return picks, logprobs, stats


def pick_tokens(logits: Tensor, batch: TreeBatch, samplings: Sequence[Sampling]) -> tuple[Tensor, Tensor]:
    return sample(logits, batch, samplings)[:2]
