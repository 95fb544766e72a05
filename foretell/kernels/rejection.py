"""p/q rejection sampling for sampled drafts, torch path. The output is exact in distribution only.

On a chain this is speculative sampling (arXiv:2211.17192). Siblings, drawn independently from the same q, are
tried in turn against what the earlier ones left of p, as in SpecInfer (arXiv:2305.09781).
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foretell.kernels import noise
from foretell.kernels.acceptance import Accepted, Paths, Sampling, pick_tokens
from foretell.kernels.batch import TreeBatch

Proposals = Mapping[int, Tensor]
"""By packed node: the fp32 [vocabulary] distribution q from which its children were drawn, in their order."""


class Trial(NamedTuple):
    """A node that the walk has reached, and that has children."""

    logits: Tensor
    """[1, vocabulary]"""
    sampling: Sampling
    key: int
    pick: int
    """The target's own draw."""
    children: list[int]
    """Their tokens."""
    q: Tensor | None


Judge = Callable[[Trial], tuple[int | None, int]]
"""Returns the place among its siblings of the accepted child, if any, and the token to emit."""


def draw(logits: Tensor, sampling: Sampling, key: int) -> tuple[int, Tensor]:
    """For a drafter: a token from the one row of `logits`, and its q. `key` is 32 random bits."""
    q = sampling.distribution(logits)[0]
    return int(noise.gumbel(key, len(q), q.device).add_(q.log()).argmax()), q


def accept_rejection(
    logits: Tensor, tokens: Tensor, batch: TreeBatch, samplings: Sequence[Sampling], proposals: Proposals
) -> Accepted:
    """Children that were chosen and not drawn, whose parent has no q, are accepted if they hold its pick."""
    return descend(logits, tokens, batch, samplings, proposals, _judge)


def _judge(trial: Trial) -> tuple[int | None, int]:
    token, q = trial.pick, trial.q
    if q is None:
        return trial.children.index(token) if token in trial.children else None, token

    # After any number of rejections, what is left of p is max(p - spent * q, 0), and it sums to `left`.
    p, spent, left = trial.sampling.distribution(trial.logits)[0], 0.0, 1.0
    remainder = None
    for place, child in enumerate(trial.children):
        u = noise.uniform(trial.key, noise.SPARE + 1 + place)
        if (spent + u * left) * q[child].item() < p[child].item():
            return place, child
        spent += left
        residual = torch.add(p, q, alpha=-spent).clamp_min_(0)
        if (left := residual.sum().item()) > 0:  # otherwise p is q but for rounding
            remainder = residual
    if remainder is not None:
        # Not the position's own noise: a drafter may have drawn the rejected tokens with that.
        fresh = noise.gumbel(noise.bits(trial.key, noise.SPARE), len(p), p.device)
        token = int(remainder.log_().add_(fresh).argmax())
    return None, token


def descend(
    logits: Tensor,
    tokens: Tensor,
    batch: TreeBatch,
    samplings: Sequence[Sampling],
    proposals: Proposals,
    judge: Judge,
) -> Accepted:
    """Walk from each root while `judge` accepts a child. A child outside the vocabulary is passed over."""
    check_proposals(logits, samplings, proposals)
    drafted, vocabulary = tokens.tolist(), range(logits.shape[1])
    picks = pick_tokens(logits, batch, samplings)[0].tolist()
    paths = []
    for tree, (first, nodes, _, prefix), sampling in zip(batch.trees, batch.spans, samplings, strict=True):
        path = [0]
        while children := [
            n for n in range(nodes) if tree[n] == path[-1] and drafted[first + n] in vocabulary
        ]:
            row, key = first + path[-1], noise.key(sampling.seed, prefix + len(path) - 1)
            offered = [drafted[first + child] for child in children]
            trial = Trial(logits[row, None], sampling, key, picks[row], offered, proposals.get(row))
            place, picks[row] = judge(trial)
            if place is None:
                break
            path.append(children[place])
        paths.append(path)
    return Accepted.of(Paths.pack(paths, batch), picks, logits)


def check_proposals(logits: Tensor, samplings: Sequence[Sampling], proposals: Proposals) -> None:
    if not all(sampling.temperature > 0 for sampling in samplings):
        raise ValueError("comparing p with q needs a temperature above 0")
    nodes, vocabulary = logits.shape
    for node, q in proposals.items():
        if not 0 <= node < nodes or (q.shape, q.dtype, q.device) != (
            (vocabulary,),
            torch.float32,
            logits.device,
        ):
            raise ValueError(
                f"the q of node {node} of {nodes} must be fp32 [{vocabulary}] on {logits.device}"
            )
