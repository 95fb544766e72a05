"""Rejection sampling over tokens or over groups. One program serves a request.

It reads whole rows of p and q only after a rejection, and of the group table only the groups that it samples.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from foretell.kernels.batch import Accepted, TreeBatch
from foretell.kernels.torch import rejection_sampling as reference
from foretell.kernels.torch.sampling import Sampling
from foretell.kernels.triton.checks import check_tensor
from foretell.kernels.triton.rng import AUX_COUNTER, gumbel, random_bits, uniform
from foretell.kernels.triton.sampling import NUM_STATS, load_key, load_probs, sample, store_token
from foretell.kernels.triton.verify_tree import empty_paths, finish_path, node_block

_BLOCK_VOCAB = tl.constexpr(4096)
_BLOCK_MEMBERS = tl.constexpr(512)


@triton.jit
def _sample_residual(
    row: tl.tensor, stats: tl.tensor, q: tl.tensor, q_scale: tl.tensor, key: tl.tensor, vocab_size: int
) -> tuple[tl.tensor, tl.tensor]:
    """A sample from max(p - q_scale * q, 0), and the sum of that residual. With no `q`, a sample from p."""
    sums, best_tokens = tl.full([_BLOCK_VOCAB], 0.0, tl.float32), tl.full([_BLOCK_VOCAB], 0, tl.int32)
    best_scores = tl.full([_BLOCK_VOCAB], -float("inf"), tl.float32)
    for begin in range(0, vocab_size, _BLOCK_VOCAB):
        token = begin + tl.arange(0, _BLOCK_VOCAB)
        residual = load_probs(row, stats, token, token < vocab_size)
        if q is not None:
            residual = tl.maximum(residual - q_scale * tl.load(q + token, token < vocab_size, 0.0), 0.0)
        scores = tl.log(tl.where(residual > 0, residual, 1.0)) + gumbel(key, token)
        better = (residual > 0) & (scores > best_scores)
        best_scores, best_tokens = tl.where(better, scores, best_scores), tl.where(better, token, best_tokens)
        sums += residual
    is_best = best_scores == tl.max(best_scores, 0)
    return tl.min(tl.where(is_best, best_tokens, vocab_size - 1), 0), tl.sum(sums, 0)


@triton.jit(
    do_not_specialize=["max_path_len", "stride", "vocab_size"],
    do_not_specialize_on_alignment=["logits", "tokens"],
)
def rejection_sampling_kernel(
    logits: tl.tensor,  # [nodes, vocab_size]
    all_stats: tl.tensor,  # [nodes, NUM_STATS]
    draft_probs: tl.tensor,  # [any, vocab_size]
    q_rows: tl.tensor,  # [nodes]: each node's row of `draft_probs`, or -1
    tokens: tl.tensor,  # [nodes]
    spans: tl.tensor,  # [requests, 4]
    picks: tl.tensor,  # [nodes]
    logprobs: tl.tensor,  # [nodes]
    paths: tl.tensor,  # [requests, max_path_len]
    path_lens: tl.tensor,  # [requests]
    max_path_len: int,
    stride: int,
    vocab_size: int,
    BLOCK_NODES: tl.constexpr,
    parents: tl.tensor,  # [nodes]
) -> None:
    request, lane = tl.program_id(0), tl.arange(0, BLOCK_NODES)
    node_start, num_nodes = tl.load(spans + 4 * request), tl.load(spans + 4 * request + 1)
    drafted = tl.load(tokens + node_start + lane, lane < num_nodes, -1)
    parent = tl.load(parents + node_start + lane, (drafted >= 0) & (drafted < vocab_size), -1)
    node, depth, sibling, q_scale, residual_mass = 0, 0, 0, 0.0, 1.0
    child = tl.min(tl.where(parent == 0, lane, BLOCK_NODES), 0)
    while child < BLOCK_NODES:
        i, token = (node_start + node).to(tl.int64), tl.load(tokens + node_start + child)
        row, stats, q_row = logits + i * stride, all_stats + i * NUM_STATS, tl.load(q_rows + i)
        if q_row < 0:
            accepted = token == tl.load(picks + i)
        else:
            q, key = draft_probs + q_row.to(tl.int64) * vocab_size, load_key(stats)
            u = uniform(key, sibling + 1 + AUX_COUNTER)
            threshold = (q_scale + u * residual_mass) * tl.load(q + token)
            accepted = threshold < load_probs(row, stats, token, token >= 0)
            if not accepted:
                q_scale += residual_mass
                residual_key = random_bits(key, AUX_COUNTER)
                token, residual_mass = _sample_residual(row, stats, q, q_scale, residual_key, vocab_size)
            if accepted | (residual_mass > 0):
                store_token(row, stats, picks + i, logprobs + i, token)
        if accepted:
            node, depth = child, depth + 1
            tl.store(paths + request * max_path_len + depth, child)
        sibling = tl.where(accepted, 0, sibling + 1)
        q_scale, residual_mass = tl.where(accepted, 0.0, q_scale), tl.where(accepted, 1.0, residual_mass)
        # The next sibling, or the first child of the node just accepted: either comes after `child`.
        child = tl.min(tl.where((parent == node) & (lane > child), lane, BLOCK_NODES), 0)
    finish_path(paths + request * max_path_len, path_lens + request, depth, max_path_len, BLOCK_NODES)


@triton.jit(
    do_not_specialize=["max_path_len", "stride", "vocab_size", "max_thinning_steps"],
    do_not_specialize_on_alignment=["logits", "tokens"],
)
def group_rejection_sampling_kernel(
    logits: tl.tensor,  # the arguments up to BLOCK_NODES are those of `rejection_sampling_kernel`
    all_stats: tl.tensor,
    draft_probs: tl.tensor,
    q_rows: tl.tensor,
    tokens: tl.tensor,
    spans: tl.tensor,
    picks: tl.tensor,
    logprobs: tl.tensor,
    paths: tl.tensor,
    path_lens: tl.tensor,
    max_path_len: int,
    stride: int,
    vocab_size: int,
    BLOCK_NODES: tl.constexpr,
    offsets: tl.tensor,  # this and the next four are `GroupTable.tensors`
    members: tl.tensor,
    token_offsets: tl.tensor,
    token_groups: tl.tensor,
    weights: tl.tensor,
    max_thinning_steps: int,
) -> None:
    request, lane = tl.program_id(0), tl.arange(0, BLOCK_NODES)
    node_start, num_nodes = tl.load(spans + 4 * request), tl.load(spans + 4 * request + 1)
    next_tokens = tl.load(tokens + node_start + lane + 1, lane + 1 < num_nodes, -1)
    leaf = tl.min(tl.where((next_tokens < 0) | (next_tokens >= vocab_size), lane, BLOCK_NODES), 0)

    # Step 0 tries the draft token. After a rejection, each thinning step tries a sample from p.
    node, step = 0, 0
    while node < leaf:
        i = (node_start + node).to(tl.int64)
        row, stats, q_row = logits + i * stride, all_stats + i * NUM_STATS, tl.load(q_rows + i).to(tl.int64)
        key, drafted = random_bits(load_key(stats), step + AUX_COUNTER), tl.load(tokens + i + 1)
        token = drafted
        if step > 0:
            token = _sample_residual(row, stats, None, 0.0, key, vocab_size)[0]

        first, last = tl.load(token_offsets + token), tl.load(token_offsets + token + 1)
        choice = (random_bits(key, AUX_COUNTER) >> 1).to(tl.int32) % (last - first)
        group = tl.load(token_groups + first + choice)
        end = tl.load(offsets + group + 1)
        p_sum, q_sum = tl.full([_BLOCK_MEMBERS], 0.0, tl.float32), tl.full([_BLOCK_MEMBERS], 0.0, tl.float32)
        for begin in range(tl.load(offsets + group), end, _BLOCK_MEMBERS):
            index = begin + tl.arange(0, _BLOCK_MEMBERS)
            member = tl.load(members + index, index < end, 0)
            weight = tl.load(weights + member, index < end, 0.0)
            q = tl.load(draft_probs + q_row * vocab_size + member, (index < end) & (q_row >= 0), 0.0)
            p_sum += weight * load_probs(row, stats, member, index < end)
            q_sum += weight * tl.where((q_row < 0) & (member == drafted), 1.0, q)
        target_prob, draft_prob, u = tl.sum(p_sum, 0), tl.sum(q_sum, 0), uniform(key, AUX_COUNTER + 1)

        store_token(row, stats, picks + i, logprobs + i, token)
        if (step == 0) & (u * draft_prob < target_prob):
            node += 1
            tl.store(paths + request * max_path_len + node, node)
        elif (step > 0) & ((u * target_prob < target_prob - draft_prob) | (step == max_thinning_steps)):
            leaf = node
        else:
            step += 1
    finish_path(paths + request * max_path_len, path_lens + request, node, max_path_len, BLOCK_NODES)


def accept_rejection(
    logits: Tensor,
    tokens: Tensor,
    batch: TreeBatch,
    samplings: Sequence[Sampling],
    draft_probs: reference.DraftProbs,
    table: reference.GroupTable | None = None,
) -> Accepted:
    reference.check_arguments(logits, batch, samplings, draft_probs, table)
    check_tensor("tokens", tokens, (batch.num_nodes,))
    picks, logprobs, stats = sample(logits, batch, samplings)
    host_rows = np.full(batch.num_nodes, -1, dtype=np.int32)
    host_rows[list(draft_probs)] = np.arange(len(draft_probs))
    q_rows = torch.from_numpy(host_rows).to(batch.device, non_blocking=True)
    stacked = torch.stack(list(draft_probs.values())) if draft_probs else torch.empty(1, device=batch.device)
    paths, grid = empty_paths(batch), (len(batch.spans),)
    tensors = logits, stats, stacked, q_rows, tokens, batch.span_table, picks, logprobs, *paths
    sizes = paths.nodes.shape[1], logits.stride(0), logits.shape[1], node_block(batch)
    with torch.cuda.device_of(logits):
        if table is None:
            rejection_sampling_kernel[grid](*tensors, *sizes, batch.parents, num_warps=16)
        else:
            groups = *table.tensors, reference.MAX_THINNING_STEPS
            group_rejection_sampling_kernel[grid](*tensors, *sizes, *groups, num_warps=16)
    return Accepted(paths, picks, logprobs)
