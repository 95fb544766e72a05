"""Rejection sampling of drafts that were sampled from a distribution q, against the target's distribution p.

Over tokens, the output follows p, though it is not the output of plain decoding. On a chain this is
speculative sampling (arXiv:2211.17192). Siblings, sampled independently from the same q, are tried in turn
against the residual that the earlier ones left of p, as in SpecInfer (arXiv:2305.09781).

Over groups of tokens that sound alike, it is Principled Coarse-Graining (arXiv:2511.13732). A token's
probability is split evenly among its groups, which turns p and q into P and Q. The group of each emitted
token follows P. The token itself does not follow p, and may even lie outside the top-k, so the rule is lossy.
Unlike in the paper, thinning stops after `MAX_THINNING_STEPS` and emits its last sample from p. That happens
at fewer than 1 in 1,000 positions, whatever p and q are.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from foretell.kernels import rng
from foretell.kernels.batch import Accepted, Paths, TreeBatch
from foretell.kernels.rng import AUX_COUNTER
from foretell.kernels.torch.sampling import Sampling, gather_logprobs, pick_tokens, sample_from_probs

MAX_THINNING_STEPS = 512

DraftProbs = Mapping[int, Tensor]
"""By packed node: the fp32 [vocab_size] distribution q from which its children were sampled, in order."""


class GroupTable:
    """Overlapping groups of tokens in compressed sparse rows, and the inverse map, on `members`' device.

    Group `k` holds `members[offsets[k]:offsets[k + 1]]`. A token that is in none, such as the end token,
    gets a group of its own. Membership need not be symmetric, so groups may be capped in size.
    """

    def __init__(self, offsets: Tensor, members: Tensor, vocab_size: int) -> None:
        offsets, members = offsets.to(members.device, torch.int64), members.long()
        if not len(offsets) or offsets[0] != 0 or offsets[-1] != len(members) or (offsets.diff() < 0).any():
            raise ValueError("offsets must rise from 0 to the number of members")
        if ((members < 0) | (members >= vocab_size)).any():
            raise ValueError(f"members must be tokens below {vocab_size}")
        ungrouped = (members.bincount(minlength=vocab_size) == 0).nonzero()[:, 0]
        sizes = torch.cat([offsets.diff(), torch.ones_like(ungrouped)])
        members = torch.cat([members, ungrouped])
        sorted_members, order = members.sort(stable=True)
        token_groups = torch.repeat_interleave(sizes)[order]
        if ((sorted_members.diff() == 0) & (token_groups.diff() == 0)).any():
            raise ValueError("a group lists a token twice")
        counts = members.bincount()

        self.vocab_size = vocab_size
        self.offsets, self.members = _csr_offsets(sizes), members.int()
        self.token_offsets, self.token_groups = _csr_offsets(counts), token_groups.int()
        """Token `t` is in the groups `token_groups[token_offsets[t]:token_offsets[t + 1]]`."""
        self.weights = 1 / counts.float()
        """fp32 [vocab_size]: the share of a token's probability that each of its groups gets."""

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """In the order in which the Triton and C kernels take them."""
        return self.offsets, self.members, self.token_offsets, self.token_groups, self.weights


def _csr_offsets(sizes: Tensor) -> Tensor:
    return torch.cat([sizes.new_zeros(1), sizes.cumsum(0)]).int()


def accept_rejection(
    logits: Tensor,
    tokens: Tensor,
    batch: TreeBatch,
    samplings: Sequence[Sampling],
    draft_probs: DraftProbs,
    table: GroupTable | None = None,
) -> Accepted:
    """Descend from each root while a child is accepted. A child outside the vocabulary is skipped.

    A parent with no q had its children chosen, not sampled. Such a child is accepted if it is the target's
    own sample. With a `table`, it is treated as if all of q were on it.
    """
    check_arguments(logits, batch, samplings, draft_probs, table)
    all_tokens, vocabulary = tokens.tolist(), range(logits.shape[1])
    picks = pick_tokens(logits, batch, samplings)[0].tolist()
    paths = []
    for tree, span, sampling in zip(batch.trees, batch.spans, samplings, strict=True):
        path, drafted = [0], all_tokens[span.node_slice]
        while children := [n for n in range(len(tree)) if tree[n] == path[-1] and drafted[n] in vocabulary]:
            row, candidates = span.node_start + path[-1], [drafted[child] for child in children]
            key, q = rng.position_key(sampling.seed, span.prefix_len + len(path) - 1), draft_probs.get(row)
            if table is not None:
                p = sampling.probs(logits[row, None])[0]
                index, picks[row] = _verify_group(table, candidates[0], p, q, key)
            elif q is not None:
                p = sampling.probs(logits[row, None])[0]
                index, picks[row] = _verify_siblings(candidates, p, q, key, picks[row])
            else:
                index = candidates.index(picks[row]) if picks[row] in candidates else None
            if index is None:
                break
            path.append(children[index])
        paths.append(path)
    return Accepted(Paths.pack(paths, batch), *gather_logprobs(logits, picks))


def _verify_siblings(
    candidates: list[int], p: Tensor, q: Tensor, key: int, target_token: int
) -> tuple[int | None, int]:
    """The index of the accepted candidate, if any, and the token to emit."""
    # After any number of rejections the residual is max(p - q_scale * q, 0), and it sums to `residual_mass`.
    q_scale, residual_mass, last_residual = 0.0, 1.0, None
    for index, token in enumerate(candidates):
        u = rng.uniform(key, AUX_COUNTER + 1 + index)
        if (q_scale + u * residual_mass) * q[token].item() < p[token].item():
            return index, token
        q_scale += residual_mass
        residual = torch.add(p, q, alpha=-q_scale).clamp_min_(0)
        if (residual_mass := residual.sum().item()) > 0:  # otherwise p equals q but for rounding
            last_residual = residual
    if last_residual is None:
        return None, target_token
    # This needs a new key: a drafter may have sampled the rejected tokens with the position's own.
    return None, sample_from_probs(last_residual, rng.random_bits(key, AUX_COUNTER))


def _verify_group(
    table: GroupTable, token: int, p: Tensor, q: Tensor | None, key: int
) -> tuple[int | None, int]:
    """0 if the draft token is accepted and otherwise None, and the token to emit."""
    if q is None:
        q = torch.zeros_like(p)
        q[token] = 1
    step_key = rng.random_bits(key, AUX_COUNTER)
    target_prob, draft_prob = _group_probs(table, token, step_key, p, q)
    if rng.uniform(step_key, AUX_COUNTER + 1) * draft_prob < target_prob:
        return 0, token

    # Thinning samples the residual: it keeps a sample from p with probability 1 - Q / P of its group. It
    # takes 1 / TV(P, Q) steps on average and is needed with probability TV(P, Q), so it costs one sample a
    # position, and no sum over the whole table.
    for step in range(1, MAX_THINNING_STEPS + 1):
        step_key = rng.random_bits(key, AUX_COUNTER + step)
        token = sample_from_probs(p, step_key)
        target_prob, draft_prob = _group_probs(table, token, step_key, p, q)
        if rng.uniform(step_key, AUX_COUNTER + 1) * target_prob < target_prob - draft_prob:
            break
    return None, token


def _group_probs(table: GroupTable, token: int, key: int, p: Tensor, q: Tensor) -> tuple[float, float]:
    """P and Q of one of the token's groups, which is chosen uniformly."""
    begin, end = table.token_offsets[token : token + 2].tolist()
    group = int(table.token_groups[begin + (rng.random_bits(key, AUX_COUNTER) >> 1) % (end - begin)])
    begin, end = table.offsets[group : group + 2].tolist()
    members = table.members[begin:end]
    weights = table.weights[members]
    return float(p[members] @ weights), float(q[members] @ weights)


def check_arguments(
    logits: Tensor,
    batch: TreeBatch,
    samplings: Sequence[Sampling],
    draft_probs: DraftProbs,
    table: GroupTable | None,
) -> None:
    (num_nodes, vocab_size), device = logits.shape, logits.device
    if table is not None and batch.has_branches:
        raise ValueError("group acceptance is defined for chains, and a draft branches")
    if table is not None and (table.vocab_size, table.members.device) != (vocab_size, device):
        raise ValueError(f"the group table must cover {vocab_size} tokens and be on {device}")
    if not all(sampling.temperature > 0 for sampling in samplings):
        raise ValueError("comparing p with q needs a temperature above 0")
    for node, q in draft_probs.items():
        if not 0 <= node < num_nodes or (*q.shape, q.dtype, q.device) != (vocab_size, torch.float32, device):
            raise ValueError(f"the q of node {node} of {num_nodes} must be fp32 [{vocab_size}] on {device}")
