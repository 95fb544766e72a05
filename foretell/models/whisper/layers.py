"""The layers that Whisper's encoder and decoder have in common."""

import torch
from torch import Tensor

from foretell.kernels import Activation, Backend, Linear, Norm
from foretell.models.checkpoint import Checkpoint


def read_norm(checkpoint: Checkpoint, name: str) -> Norm:
    return Norm(checkpoint[f"{name}.weight"], checkpoint[f"{name}.bias"], eps=1e-5)


def read_linear(
    checkpoint: Checkpoint,
    backend: Backend,
    *names: str,
    norm: Norm | None = None,
    activation: Activation | None = None,
) -> Linear:
    """Several projections of one input as one layer. Whisper's key projections have no bias."""
    weights = [checkpoint[f"{name}.weight"] for name in names]
    biases: list[Tensor] = [
        weight.new_zeros(len(weight)) if name.endswith("k_proj") else checkpoint[f"{name}.bias"]
        for name, weight in zip(names, weights, strict=True)
    ]
    return backend.linear(torch.cat(weights), torch.cat(biases), norm, activation)


class Block:
    """Self-attention's projections and the MLP."""

    def __init__(self, checkpoint: Checkpoint, backend: Backend, name: str) -> None:
        projections = (f"{name}.self_attn.{part}_proj" for part in "qkv")
        norm = read_norm(checkpoint, f"{name}.self_attn_layer_norm")
        self.qkv = read_linear(checkpoint, backend, *projections, norm=norm)
        self.out = read_linear(checkpoint, backend, f"{name}.self_attn.out_proj")
        norm = read_norm(checkpoint, f"{name}.final_layer_norm")
        self.up = read_linear(checkpoint, backend, f"{name}.fc1", norm=norm, activation="gelu")
        self.down = read_linear(checkpoint, backend, f"{name}.fc2")
