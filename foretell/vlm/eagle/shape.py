"""The drafter's sizes, which its file records."""

import math
from dataclasses import dataclass

import torch

from foretell.models.rope import RotaryEmbedding, inverse_frequencies

KIND = "eagle"
HEAD_SIZE, EPS = 64, 1e-6


@dataclass(frozen=True)
class Shape:
    width: int
    heads: int
    inner: int
    """Of each gated MLP."""
    mlps: int
    ahead: int
    """Heads that guess further tokens in the same pass."""

    @classmethod
    def suiting(cls, target_width: int) -> "Shape":
        """Two thirds as wide as the target."""
        units = max(target_width * 2 // 3 // HEAD_SIZE, 1)
        return cls(units * HEAD_SIZE, math.ceil(0.6 * units), round(2.2 * units) * HEAD_SIZE, mlps=2, ahead=2)

    def rope(self, positions: int, device: torch.device) -> RotaryEmbedding:
        inv_freq = inverse_frequencies(HEAD_SIZE, 10_000)
        return RotaryEmbedding(inv_freq, positions, self.heads, self.heads, device)
