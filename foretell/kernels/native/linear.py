"""The fused int8 linear layer: packing its weights for `linear.c`, and calling it."""

import ctypes
import struct
from ctypes import c_double, c_long, c_void_p
from itertools import accumulate
from typing import get_args

import torch
from torch import Tensor
from torch.nn.functional import pad

from foretell.kernels.native.rounding import quantize_blocks
from foretell.kernels.torch.linear import (
    ZERO_POINT,
    Activation,
    Linear,
    LinearWeights,
    Rounding,
    quantize_weight,
)

_SETTINGS = struct.Struct("6qd2q")  # the other fields of a `Layer`, and the sizes of its two optional arrays


class _Layer(ctypes.Structure):
    """The `Layer` of linear.c, which documents its fields."""

    _fields_ = (
        *((name, c_void_p) for name in ("weight", "scale", "bias", "offset", "gamma", "beta")),
        *((name, c_void_p) for name in ("block_scales", "half_weight")),
        *((name, c_long) for name in ("inputs", "outputs", "depth", "panels", "norm", "activation")),
        ("eps", c_double),
    )


def pack_linear(library: ctypes.CDLL, layer: LinearWeights) -> Tensor:
    """A whole layer as bytes: the arrays of its `Layer` in their order, and then its other fields."""
    weight, bias, norm, activation, _ = layer
    rounding = layer.rounding or Rounding()
    parts = 2 if activation == "swiglu" else 1
    outputs, inputs = len(weight) // parts, weight.shape[1]
    lanes, panel_width = library.lanes(), library.panel_width()

    def pad_to_panels(rows: Tensor) -> Tensor:
        """Under SwiGLU it also interleaves the gate and up projections, `lanes` rows at a time."""
        rows = pad(rows.view(parts, outputs, -1), (0, 0, 0, -outputs % (panel_width // parts)))
        return rows.view(parts, -1, lanes, rows.shape[2]).transpose(0, 1).flatten(0, 2).contiguous()

    block_scales = half_weight = torch.empty(0, dtype=torch.uint8)
    if rounding.block_scales:
        qweight, block_scales, scales = quantize_blocks(weight, rounding.samples)
        block_scales = (
            pad_to_panels(block_scales).view(-1, panel_width, block_scales.shape[1]).transpose(1, 2)
        )
    else:
        qweight, scales = quantize_weight(weight, limit_pair_sums=not library.has_vnni())
    qweight, depth = pad_to_panels(qweight), qweight.shape[1]
    if rounding.rescore:
        half_weight = pad(weight.half(), (0, depth - inputs))
    row_sums = torch.cat([chunk.sum(1, dtype=torch.int32) for chunk in torch.split(qweight, 256)])
    if rounding.block_scales:
        qweight ^= -ZERO_POINT  # which makes them unsigned
    gamma, beta = torch.zeros(2, depth)
    if norm is not None:
        gamma[:inputs] = norm.weight
        beta[:inputs] = 0 if norm.bias is None else norm.bias
    settings = _SETTINGS.pack(
        *(inputs, outputs, depth, len(qweight) // panel_width),
        0 if norm is None else 2 if norm.bias is None else 1,
        (None, *get_args(Activation)).index(activation),
        0.0 if norm is None else norm.eps,
        *(block_scales.nbytes, half_weight.nbytes),
    )
    arrays = (
        qweight.view(torch.int32).view(-1, panel_width, depth // 4).transpose(1, 2),
        pad_to_panels(scales),
        pad_to_panels(torch.zeros(len(weight)) if bias is None else bias.float()),
        *(row_sums * ZERO_POINT, gamma, beta, block_scales, half_weight),
        torch.tensor([*settings], dtype=torch.uint8),
    )
    return torch.cat([array.flatten().view(torch.uint8) for array in arrays])


class NativeLinear:
    def __init__(self, library: ctypes.CDLL, threads: int, packed: Tensor) -> None:
        """`packed` is the result of `pack_linear`. It is used in place, so it may be a mapped file."""
        self._kernel, self._threads, self.packed = library.linear, threads, packed
        *settings, block_bytes, half_bytes = _SETTINGS.unpack(packed[-_SETTINGS.size :].numpy().tobytes())
        self.in_features, self.out_features, depth, panels = settings[:4]
        columns = panels * library.panel_width()
        sizes = (columns * depth, 4 * columns, 4 * columns, 4 * columns, 4 * depth, 4 * depth, block_bytes)
        *arrays, blocks, halves = accumulate(sizes, initial=packed.data_ptr())
        self._layer = _Layer(
            *arrays, blocks if block_bytes else None, halves if half_bytes else None, *settings
        )
        self.address = ctypes.addressof(self._layer)

    def move_to(self, memory: Tensor) -> None:
        """Copy the packed bytes to `memory`, and use them there. `address` stays the same."""
        offset = memory.data_ptr() - self.packed.data_ptr()
        self.packed = memory.copy_(self.packed)
        for name, kind, *_ in _Layer._fields_:
            if kind is c_void_p and (pointer := getattr(self._layer, name)):
                setattr(self._layer, name, pointer + offset)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows, stride = check_rows(x, self.in_features)
        out = torch.empty(rows, self.out_features, dtype=torch.float32)
        residual_ptr = None
        if residual is not None:
            if residual.shape != out.shape or residual.dtype is not out.dtype or not residual.is_contiguous():
                raise ValueError(f"the residual must be contiguous fp32 of {out.shape}")
            residual_ptr = residual.data_ptr()
        self._kernel(self.address, x.data_ptr(), stride, rows, residual_ptr, out.data_ptr(), self._threads)
        return out


def check_rows(x: Tensor, in_features: int) -> tuple[int, int]:
    """Check a layer's input, and return its number of rows and their stride."""
    (rows, columns), (stride, column_stride) = x.shape, x.stride()
    if columns != in_features or column_stride != 1 or x.dtype is not torch.float32:
        raise ValueError(f"expected fp32 rows of {in_features} adjacent values, not {x.dtype} {x.shape}")
    return rows, stride


def layer_address(layer: Linear, inputs: int, outputs: int) -> int:
    """The address of a layer's C structure, for a kernel that expects these numbers of features."""
    if not isinstance(layer, NativeLinear) or (layer.in_features, layer.out_features) != (inputs, outputs):
        raise ValueError(f"expected one of this back end's layers, from {inputs} values to {outputs}")
    return layer.address
