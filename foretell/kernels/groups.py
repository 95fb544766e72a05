"""Group acceptance, torch path: rejection sampling over overlapping groups of tokens that sound alike.

The rule is that of Principled Coarse-Graining (arXiv:2511.13732). A token's chance is split evenly among its
groups, which turns p and q into P and Q. The group of each emitted token follows P. The token itself does not
follow p, and may even lie outside the top-k, so the rule is lossy.

It differs in one way: thinning stops after `MAX_THINNING` draws and emits the last, a plain draw from p.
That happens at fewer than 1 in 1,000 positions, whatever p and q are.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from foretell.kernels import noise
from foretell.kernels.acceptance import Accepted, Sampling
from foretell.kernels.batch import TreeBatch
from foretell.kernels.rejection import Proposals, Trial, descend

MAX_THINNING = 512


class GroupTable:
    """Groups in compressed sparse rows, both ways, on the device of `members`.

    Group `k` holds `members[offsets[k]:offsets[k + 1]]`. A token that is in none, such as the end token,
    gets a group of its own. Membership need not be symmetric, so groups may be capped in size.
    """

    def __init__(self, offsets: Tensor, members: Tensor, vocabulary: int) -> None:
        offsets, members = offsets.to(members.device, torch.int64), members.long()
        if not len(offsets) or offsets[0] != 0 or offsets[-1] != len(members) or (offsets.diff() < 0).any():
            raise ValueError("offsets must rise from 0 to the number of members")
        if ((members < 0) | (members >= vocabulary)).any():
            raise ValueError(f"members must be tokens below {vocabulary}")
        alone = (members.bincount(minlength=vocabulary) == 0).nonzero()[:, 0]
        sizes, members = torch.cat([offsets.diff(), torch.ones_like(alone)]), torch.cat([members, alone])
        by_token, order = members.sort(stable=True)
        owners = torch.repeat_interleave(sizes)[order]
        if ((by_token.diff() == 0) & (owners.diff() == 0)).any():
            raise ValueError("a group lists a token twice")
        counts = members.bincount()

        self.vocabulary = vocabulary
        self.offsets, self.members = _offsets(sizes), members.int()
        self.owner_offsets, self.owners = _offsets(counts), owners.int()
        """Token `t` is in the groups `owners[owner_offsets[t]:owner_offsets[t + 1]]`."""
        self.shares = 1 / counts.float()
        """fp32 [vocabulary]: the part of a token's chance that each of its groups gets."""

    @classmethod
    def from_lists(
        cls, groups: Sequence[Sequence[int]], vocabulary: int, device: torch.device
    ) -> "GroupTable":
        members = torch.tensor(
            [token for group in groups for token in group], dtype=torch.int64, device=device
        )
        return cls(torch.tensor([0, *accumulate(map(len, groups))]), members, vocabulary)


def accept_groups(
    logits: Tensor,
    tokens: Tensor,
    batch: TreeBatch,
    samplings: Sequence[Sampling],
    proposals: Proposals,
    table: GroupTable,
) -> Accepted:
    """Every draft must be a chain. Where a parent has no q, all of q is on its child."""
    check_table(table, logits, batch)
    return descend(logits, tokens, batch, samplings, proposals, partial(_judge, table))


def check_table(table: GroupTable, logits: Tensor, batch: TreeBatch) -> None:
    if batch.branches:
        raise ValueError("group acceptance is defined for chains, and a draft branches")
    if table.vocabulary != logits.shape[1] or table.members.device != logits.device:
        raise ValueError(f"the group table must cover {logits.shape[1]} tokens and be on {logits.device}")


def _judge(table: GroupTable, trial: Trial) -> tuple[int | None, int]:
    (token,), p, q = trial.children, trial.sampling.distribution(trial.logits)[0], trial.q
    if q is None:
        q = torch.zeros_like(p)
        q[token] = 1

    key = noise.bits(trial.key, noise.SPARE)
    target, draft = _masses(table, token, key, p, q)
    if noise.uniform(key, noise.SPARE + 1) * draft < target:
        return 0, token

    # Thinning: keep a draw from p with chance 1 - Q / P of its group. It takes 1 / TV(P, Q) draws on average
    # and is needed with chance TV(P, Q), so it costs one draw a position, and no sum over the whole table.
    log_p = p.log()
    for attempt in range(1, MAX_THINNING + 1):
        key = noise.bits(trial.key, noise.SPARE + attempt)
        token = int(noise.gumbel(key, len(p), p.device).add_(log_p).argmax())
        target, draft = _masses(table, token, key, p, q)
        if noise.uniform(key, noise.SPARE + 1) * target < target - draft:
            break
    return None, token


def _masses(table: GroupTable, token: int, key: int, p: Tensor, q: Tensor) -> tuple[float, float]:
    """P and Q of one of the token's groups, drawn uniformly."""
    begin, end = table.owner_offsets[token : token + 2].tolist()
    group = int(table.owners[begin + (noise.bits(key, noise.SPARE) >> 1) % (end - begin)])
    begin, end = table.offsets[group : group + 2].tolist()
    members = table.members[begin:end]
    shares = table.shares[members]
    return float(p[members] @ shares), float(q[members] @ shares)


def _offsets(sizes: Tensor) -> Tensor:
    return torch.cat([sizes.new_zeros(1), sizes.cumsum(0)]).int()
