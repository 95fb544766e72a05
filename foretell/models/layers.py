"""What the encoders and Whisper's decoder share: loading layers by name, and the transformer block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from foretell.kernels import Activation, Backend, Linear, LinearWeights, Norm, Rounding
from foretell.models.checkpoint import Checkpoint
from foretell.models.weight_cache import cached_linear

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From queries, keys and values of [length, heads, head_dim] to [length, hidden_size]."""


@dataclass(frozen=True)
class Loader:
    """Reads the tensors whose names start with `prefix`, and builds a back end's layers from them."""

    checkpoint: Checkpoint
    backend: Backend
    prefix: str
    norm_eps: float = 1e-5

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint

    def __getitem__(self, name: str) -> Tensor:
        return self.checkpoint[self.prefix + name]

    def get(self, name: str) -> Tensor | None:
        return self[name] if name in self else None  # noqa: SIM401

    def submodule(self, name: str) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def norm(self, name: str) -> Norm:
        """A layer norm on the CPU, to fuse into a linear layer."""
        return Norm(self[f"{name}.weight"], self[f"{name}.bias"], self.norm_eps)

    def device_norm(self, name: str) -> Norm:
        """A layer norm on the back end's device, to call by itself."""
        return self.norm(name).to(self.backend.device, self.backend.dtype)

    def linear(
        self,
        *names: str,
        norm: Norm | None = None,
        activation: Activation | None = None,
        rounding: Rounding | None = None,
    ) -> Linear:
        """Several projections of one input, fused. A key projection may have no bias, as in Whisper."""

        def read() -> LinearWeights:
            weights = [self[f"{name}.weight"] for name in names]
            biases = [
                weight.new_zeros(len(weight))
                if name.endswith("k_proj") and f"{name}.bias" not in self
                else self[f"{name}.bias"]
                for name, weight in zip(names, weights, strict=True)
            ]
            return LinearWeights(torch.cat(weights), torch.cat(biases), norm, activation, rounding)

        return self.cached_linear((names, norm, activation, rounding), read)

    def cached_linear(self, key: object, read: Callable[[], LinearWeights]) -> Linear:
        """A layer whose weights `read` derives from the checkpoint, unless the weight cache has them."""
        return cached_linear(self.checkpoint, self.backend, (self.prefix, key), read)


def conv1d(backend: Backend, weight: Tensor, bias: Tensor | None, activation: Activation | None) -> Linear:
    """A convolution of [out_channels, in_channels, kernel], as a linear layer over the rows of `im2col`."""
    return backend.linear(weight.transpose(1, 2).flatten(1), bias, None, activation)


def im2col(x: Tensor, kernel: int, stride: int) -> Tensor:
    """From contiguous [frames, channels] to [outputs, kernel * channels], as overlapping views."""
    frames, channels = x.shape
    return x.as_strided(((frames - kernel) // stride + 1, kernel * channels), (stride * channels, 1))


def packed_attention(backend: Backend, lengths: Sequence[int]) -> Attention:
    """Attention within each of several sequences, which are packed end to end."""
    if len(lengths) == 1:
        return backend.dense_attention
    attend = backend.encoder_attention(lengths, [None] * len(lengths))
    return lambda q, k, v: attend(q, torch.stack([k, v], 1).split_with_sizes(lengths))


@dataclass(frozen=True)
class TransformerBlock:
    """A pre-norm block over [length, hidden_size]. The norms are fused into `qkv_proj` and `fc1`."""

    num_heads: int
    qkv_proj: Linear
    out_proj: Linear
    fc1: Linear
    fc2: Linear

    def __call__(self, x: Tensor, attention: Attention) -> Tensor:
        return self.mlp(self.self_attention(x, attention))

    def self_attention(self, x: Tensor, attention: Attention) -> Tensor:
        q, k, v = self.qkv_proj(x).view(len(x), 3, self.num_heads, -1).unbind(1)
        return self.out_proj(attention(q, k, v), residual=x)

    def mlp(self, x: Tensor) -> Tensor:
        return self.fc2(self.fc1(x), residual=x)
