"""A linear layer with its norm before it and its activation and residual after, for a path to fuse."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor
from torch.nn import functional

Activation = Literal["gelu", "swiglu", "gelu_tanh"]
"""Under `swiglu` the weight is the gate's rows followed by the up projection's."""


@dataclass(frozen=True)
class Norm:
    """A layer norm, or an RMS norm when there is no bias."""

    weight: Tensor
    bias: Tensor | None
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return functional.rms_norm(x, self.weight.shape, self.weight, self.eps)
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Norm":
        bias = None if self.bias is None else self.bias.to(device, dtype)
        return Norm(self.weight.to(device, dtype), bias, self.eps)


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """`residual + activation(norm(x) @ weight.T + bias)`, for x of [rows, inputs]."""


@dataclass(frozen=True)
class UnfusedLinear:
    """The torch path: each step is its own operator, around any matmul."""

    matmul: Callable[[Tensor], Tensor]
    norm: Norm | None
    activation: Activation | None

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = self.matmul(x if self.norm is None else self.norm(x))
        if self.activation == "gelu":
            y = functional.gelu(y)
        elif self.activation == "gelu_tanh":
            y = functional.gelu(y, approximate="tanh")
        elif self.activation == "swiglu":
            gate, up = y.chunk(2, dim=1)
            y = functional.silu(gate) * up
        return y if residual is None else y.add_(residual)
