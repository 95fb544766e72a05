"""int8 weights, and the torch path of the int8 matmul.

Weights and activations both pass through a block Hadamard rotation, which leaves their product alone and
spreads outliers over 64 columns. Each weight row and each activation row then has its own scale: a scale for
a whole tensor would make one row's result depend on the others in its tree or batch.
"""

import platform
import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

ROTATION = 64
ZERO_POINT = 128  # of activations, which are unsigned bytes
_SIGNS = 0x6A09E667F3BCC908  # as in linear.c
_SLAB = 256  # rows quantised at a time, so that loading a large head needs little memory


@cache
def _hadamard() -> Tensor:
    """With random signs on its rows: a plain one would gather a block's mean into one column."""
    matrix = torch.ones(1, 1)
    while len(matrix) < ROTATION:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix * torch.tensor([[-1.0 if _SIGNS >> row & 1 else 1.0] for row in range(ROTATION)])


def rotate(x: Tensor) -> Tensor:
    """Pad the rows to whole blocks and transform each block. Products grow by a factor of `ROTATION`."""
    if missing := -x.shape[1] % ROTATION:
        x = functional.pad(x, (0, missing))
    return (x.reshape(-1, ROTATION) @ _hadamard()).view(x.shape)


def quantize(weight: Tensor, paired: bool = False) -> tuple[Tensor, Tensor]:
    """int8 [outputs, padded inputs] and fp32 [outputs], whose product multiplies `rotate(x)`.

    Without VNNI, x86 adds the products of each two neighbours in 16 bits, with saturation. `paired` keeps two
    such weights' sum within 128. That costs them about half a bit, and leaves the activations all eight.
    """
    outputs, inputs = weight.shape
    rows, scales = torch.empty(outputs, inputs + -inputs % ROTATION, dtype=torch.int8), torch.empty(outputs)
    for first in range(0, outputs, _SLAB):
        slab = slice(first, first + _SLAB)
        rotated = rotate(weight[slab].float())
        peaks = rotated.abs().amax(1)
        if paired:
            peaks = peaks.maximum((rotated[:, ::2] + rotated[:, 1::2]).abs_().amax(1))
        scales[slab] = peaks.clamp_min(1e-20) / 127
        rows[slab] = rotated.div_(scales[slab, None]).round_()
    return rows, scales / ROTATION


def provider() -> str:
    """The int8 matmul that torch has for this processor. `weight-only` needs no engine, and runs on any.

    torch 2.11 makes `x86` the default engine on ARM too, where FBGEMM then fails to pack a weight.
    """
    x86 = platform.machine().lower() in ("x86_64", "amd64")
    return "fbgemm" if x86 and torch.backends.quantized.engine in ("x86", "fbgemm") else "weight-only"


def int8_matmul(weight: Tensor, bias: Tensor | None, provider: str) -> Callable[[Tensor], Tensor]:
    """Pack `weight` and return the function `x @ weight.T + bias`."""
    rows, scales = quantize(weight, paired=provider == "fbgemm")
    offset = torch.zeros(len(rows)) if bias is None else bias.float()
    if provider == "weight-only":
        return lambda x: torch.ops.aten._weight_int8pack_mm(rotate(x), rows, scales).add_(offset)

    with warnings.catch_warnings():
        # Quantized tensors are deprecated, and still the only way into FBGEMM's packed weights.
        warnings.simplefilter("ignore", UserWarning)
        zero_points = torch.zeros(len(rows), dtype=torch.long)
        quantized = torch._make_per_channel_quantized_tensor(rows, scales.double(), zero_points, 0)
        packed = torch.ops.quantized.linear_prepack(quantized, None)
    multiply = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32

    def matmul(x: Tensor) -> Tensor:
        x = rotate(x)
        scale = x.abs().amax(1, keepdim=True).clamp_min_(1e-20).div_(127)
        return torch.addcmul(offset, multiply(x.div_(scale), 1.0, ZERO_POINT, packed), scale)

    return matmul
