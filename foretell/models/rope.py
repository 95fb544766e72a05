"""Rotary position embeddings (RoPE), for every model here.

Checkpoints rotate column `i` of a head together with column `i + head_dim / 2`. A decoder's weights are
reordered at load so that the two are neighbours, and so form one complex number. RoPE is then a single
complex product over the fused QKV projection. Dot products of queries and keys do not depend on the order.
"""

import math
from typing import Any

import torch
from torch import Tensor

from foretell.api.errors import ModelError


def inverse_frequencies(head_dim: int, theta: float) -> Tensor:
    """fp32 [head_dim / 2]: the radians by which each pair of columns turns from one position to the next."""
    inv_freq: Tensor = 1 / theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    return inv_freq


def scaled_inverse_frequencies(config: dict[str, Any], head_dim: int, name: str) -> Tensor:
    """As a config's `rope_parameters` give them, or its older `rope_theta` and `rope_scaling`."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    if rope_type not in ("default", "linear", "llama3"):
        raise ModelError(f"{name} has rope type {rope_type!r}; supported are default, linear and llama3")
    if (rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1) != 1:
        raise ModelError(f"{name} has a partial_rotary_factor, which is not supported")

    inv_freq = inverse_frequencies(head_dim, rope.get("rope_theta") or config.get("rope_theta") or 10_000)
    if rope_type == "linear":
        inv_freq = inv_freq / rope["factor"]
    elif rope_type == "llama3":
        # Only the low frequencies, which complete few cycles within the original context, are scaled.
        cycles = inv_freq * rope["original_max_position_embeddings"] / math.tau
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        inv_freq = torch.lerp(
            inv_freq / rope["factor"], inv_freq, ((cycles - low) / (high - low)).clamp(0, 1)
        )
    return inv_freq


def compute_freqs_cis(inv_freq: Tensor, positions: Tensor) -> Tensor:
    """complex [positions, head_dim / 2]: the rotation of each pair of columns."""
    angles = torch.outer(positions.float(), inv_freq)
    return torch.complex(angles.cos(), angles.sin())


def rotate_halves(x: Tensor, freqs_cis: Tensor) -> Tensor:
    """RoPE on [..., positions, head_dim] in a checkpoint's own order of columns. It is differentiable."""
    cos, sin = freqs_cis.real.to(x), freqs_cis.imag.to(x)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def interleave(weight: Tensor, head_dim: int) -> Tensor:
    """Reorder a query or key projection's [heads * head_dim, ...] so that each pair is adjacent."""
    return weight.reshape(-1, 2, head_dim // 2, *weight.shape[1:]).transpose(1, 2).flatten(0, 2)


class RotaryEmbedding:
    """The rotations of a fused QKV projection, by position."""

    def __init__(
        self, inv_freq: Tensor, max_positions: int, num_heads: int, num_kv_heads: int, device: torch.device
    ) -> None:
        self._table = compute_freqs_cis(inv_freq, torch.arange(max_positions)).to(device)
        rotated = [1] * (num_heads + num_kv_heads) + [0] * num_kv_heads
        self._rotated = torch.tensor(rotated, dtype=torch.int32, device=device)

    def freqs_cis(self, positions: Tensor) -> Tensor:
        """complex [nodes, all heads * head_dim / 2]. Value heads get position 0's rotation, which is none."""
        rows = torch.outer(positions, self._rotated).view(-1)
        return self._table.index_select(0, rows).view(len(positions), -1)
