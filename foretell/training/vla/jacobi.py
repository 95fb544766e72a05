"""Jacobi iteration over many moments at once, for training and for what a recipe reports."""

from typing import NamedTuple

import torch
from torch import Tensor

from foretell.training.vla.examples import Batch
from foretell.vla.policy import BINS
from foretell.vla.small import PolicyNetwork

_ROWS = 128  # moments at a time
_EARLY = 2


class Trajectories(NamedTuple):
    prompts: Tensor
    iterates: Tensor
    """uint8 [moments, steps, tokens], from the first guess. The fixed point fills the rest."""
    passes: Tensor
    """[moments]: those that changed the iterate. One more shows that it is the fixed point."""


@torch.no_grad()
def iterate(network: PolicyNetwork, data: Batch, rows: list[int]) -> Trajectories:
    device, count = network.slots.device, data.tokens.shape[1]
    parts = []
    for first in range(0, len(rows), _ROWS):
        batch = data.take(rows[first : first + _ROWS], device)
        prompts = torch.cat(network.senses(*batch[:3]), 1)
        iterates = batch.starts.to(torch.uint8)[:, None].repeat(1, count + 1, 1)
        moving, passes = torch.arange(len(prompts), device=device), torch.zeros_like(batch.tokens[:, 0])
        for step in range(count):
            before = iterates[moving, step].long()
            after = network(prompts[moving], before).argmax(2)
            iterates[moving, step + 1 :] = after.to(torch.uint8)[:, None]
            if not len(moving := moving[(after != before).any(1)]):
                break
            passes[moving] += 1
        parts.append((prompts.cpu(), iterates.cpu(), passes.cpu()))
    return Trajectories(*map(torch.cat, zip(*parts, strict=True)))


def assess(network: PolicyNetwork, data: Batch, rows: list[int]) -> dict[str, float]:
    """An error is the mean distance from the demonstrated values, as a share of their range."""
    _, iterates, passes = iterate(network, data, rows)
    early, exact = ((iterates[:, step] - data.tokens[rows]).abs().float().mean() for step in (_EARLY, -1))
    return {
        "held_out_moments": len(rows),
        "error": round(exact.item() / BINS, 4),
        "error_after_two_passes": round(early.item() / BINS, 4),
        "passes": round(passes.float().mean().item() + 1, 2),
    }
