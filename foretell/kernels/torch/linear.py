"""Linear layers with the norm before them and the activation and residual after, and their int8 matmul.

In int8, weights and activations both pass through a block Hadamard rotation, which leaves their product
unchanged and spreads outliers over 64 columns. Each weight row and each activation row then has its own
scale. A per-tensor scale would make one row's result depend on the others in its tree or batch.
"""

import platform
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

HADAMARD_SIZE = 64
ZERO_POINT = 128  # of activations, which are unsigned bytes
_HADAMARD_SIGNS = 0x6A09E667F3BCC908  # as in native/linear.c
_CHUNK_ROWS = 256  # rows quantised at a time, so that loading a large head needs little memory

Activation = Literal["gelu", "swiglu", "gelu_tanh"]
"""Under `swiglu`, the weight is the gate projection's rows followed by the up projection's."""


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


class Rounding(NamedTuple):
    """How a layer spends a little time to lose less in int8. Only the C kernels act on it."""

    block_scales: bool = False
    """Each 64 weights, and each 64 activations, have their own scale."""
    samples: Tensor | None = None
    """With block scales, typical inputs of the matmul, [samples, in_features], to round the weights for."""
    rescore: bool = False
    """For a head, with no activation or residual: each row's top logits are computed again in fp32."""


class LinearWeights(NamedTuple):
    """The arguments of `Backend.linear`."""

    weight: Tensor
    bias: Tensor | None = None
    norm: Norm | None = None
    activation: Activation | None = None
    rounding: Rounding | None = None


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """`residual + activation(norm(x) @ weight.T + bias)`, for x of [rows, in_features]."""


@dataclass(frozen=True)
class UnfusedLinear:
    """A `Linear` in which each step is a torch operator, around any matmul."""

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


@cache
def _hadamard_matrix() -> Tensor:
    """Its rows have fixed random signs, since a plain one would gather a block's mean into one column."""
    matrix = torch.ones(1, 1)
    while len(matrix) < HADAMARD_SIZE:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix * torch.tensor([[-1.0 if _HADAMARD_SIGNS >> i & 1 else 1.0] for i in range(HADAMARD_SIZE)])


def hadamard_transform(x: Tensor) -> Tensor:
    """Pad the rows to whole blocks and rotate each block. Dot products grow `HADAMARD_SIZE` times."""
    if padding := -x.shape[1] % HADAMARD_SIZE:
        x = functional.pad(x, (0, padding))
    return (x.reshape(-1, HADAMARD_SIZE) @ _hadamard_matrix()).view(x.shape)


def quantize_weight(weight: Tensor, limit_pair_sums: bool) -> tuple[Tensor, Tensor]:
    """int8 [out_features, padded in_features] and fp32 scales [out_features], for a rotated input.

    Without VNNI, x86 adds each two neighbouring products in 16 bits, with saturation. `limit_pair_sums` keeps
    the sum of two such weights within 128. It costs them about half a bit, and activations keep all eight.
    """
    out_features, in_features = weight.shape
    qweight = torch.empty(out_features, in_features + -in_features % HADAMARD_SIZE, dtype=torch.int8)
    scales = torch.empty(out_features)
    for first in range(0, out_features, _CHUNK_ROWS):
        rows = slice(first, first + _CHUNK_ROWS)
        rotated = hadamard_transform(weight[rows].float())
        absmax = rotated.abs().amax(1)
        if limit_pair_sums:
            absmax = absmax.maximum((rotated[:, ::2] + rotated[:, 1::2]).abs_().amax(1))
        scales[rows] = absmax.clamp_min(1e-20) / 127
        qweight[rows] = rotated.div_(scales[rows, None]).round_()
    return qweight, scales / HADAMARD_SIZE


def int8_engine() -> str:
    """The int8 matmul that torch has for this processor. `weight-only` runs on any.

    torch 2.11 makes `x86` the default engine on ARM too, where FBGEMM then fails to pack a weight.
    """
    x86 = platform.machine().lower() in ("x86_64", "amd64")
    return "fbgemm" if x86 and torch.backends.quantized.engine in ("x86", "fbgemm") else "weight-only"


def int8_matmul(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Quantise and pack `weight`, and return the function `x @ weight.T + bias`."""
    qweight, scales = quantize_weight(weight, limit_pair_sums=int8_engine() == "fbgemm")
    bias = torch.zeros(len(qweight)) if bias is None else bias.float()
    if int8_engine() == "weight-only":
        return lambda x: torch.ops.aten._weight_int8pack_mm(hadamard_transform(x), qweight, scales).add_(bias)

    with warnings.catch_warnings():
        # Quantized tensors are deprecated, but are still the only way to pack a weight for FBGEMM.
        warnings.simplefilter("ignore", UserWarning)
        zero_points = torch.zeros(len(qweight), dtype=torch.long)
        quantized = torch._make_per_channel_quantized_tensor(qweight, scales.double(), zero_points, 0)
        packed = torch.ops.quantized.linear_prepack(quantized, None)
    fbgemm_linear = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32

    def matmul(x: Tensor) -> Tensor:
        x = hadamard_transform(x)
        scale = x.abs().amax(1, keepdim=True).clamp_min_(1e-20).div_(127)
        return torch.addcmul(bias, fbgemm_linear(x.div_(scale), 1.0, ZERO_POINT, packed), scale)

    return matmul
