"""Rotary positions, as one complex product over the fused output of the query, key and value projections.

Checkpoints pair column `i` of a head with column `i + size / 2`. `interleave` reorders the weights so that
the two are neighbours, and so one complex number. Dot products of queries and keys do not notice the order.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foretell.api.errors import ModelError


def frequencies(config: dict[str, Any], head_size: int, name: str) -> tuple[float, ...]:
    """From `rope_parameters`, or from its older spelling as `rope_theta` and `rope_scaling`."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ("default", "linear", "llama3"):
        raise ModelError(f"{name} has rope type {kind!r}; supported are default, linear and llama3")
    if (rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1) != 1:
        raise ModelError(f"{name} has a partial_rotary_factor, which is not supported")

    theta = rope.get("rope_theta") or config.get("rope_theta") or 10_000
    rates = 1 / theta ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)
    if kind == "linear":
        rates = rates / rope["factor"]
    elif kind == "llama3":
        # Pairs that turned few times in the original context are slowed; those that turned often are not.
        turns = rates * rope["original_max_position_embeddings"] / math.tau
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        rates = torch.lerp(rates / rope["factor"], rates, ((turns - low) / (high - low)).clamp(0, 1))
    return tuple(rates.tolist())


def interleave(rows: Tensor, head_size: int) -> Tensor:
    """Reorder a query or key projection's [heads * size, ...] so that each pair is adjacent."""
    return rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).transpose(1, 2).flatten(0, 2)


class Rope:
    def __init__(
        self, rates: Sequence[float], positions: int, turned: int, unturned: int, device: torch.device
    ) -> None:
        """`turned` heads of queries and keys are followed by `unturned` heads of values."""
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), torch.tensor(rates))
        self._table = torch.complex(angles.cos(), angles.sin()).to(device)
        self._turned = (torch.arange(turned + unturned, device=device) < turned).int()

    def factors(self, positions: Tensor) -> Tensor:
        """complex [nodes, heads * size / 2], for a whole pass. Values get position 0's, which is 1."""
        rows = torch.outer(positions, self._turned).view(-1)
        return self._table.index_select(0, rows).view(len(positions), -1)


def turn(qkv: Tensor, factors: Tensor) -> None:
    """Rotate [nodes, heads * size] in place."""
    if qkv.dtype is torch.float32:
        qkv.view(torch.complex64).mul_(factors)
    else:  # torch has no complex bf16
        qkv.copy_(qkv.float().view(torch.complex64).mul_(factors).view(torch.float32))
