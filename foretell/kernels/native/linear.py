"""Weights packed for `linear.c`."""

import ctypes
from typing import get_args

import torch
from torch import Tensor
from torch.nn.functional import pad

from foretell.kernels.int8 import ZERO_POINT, quantize
from foretell.kernels.linear import Activation, Norm


class _Layer(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("weight", "scale", "bias", "offset", "gamma", "beta")),
        *((name, ctypes.c_long) for name in ("inputs", "outputs", "depth", "panels", "norm", "activation")),
        ("eps", ctypes.c_double),
    )


class NativeLinear:
    def __init__(
        self,
        library: ctypes.CDLL,
        threads: int,
        weight: Tensor,
        bias: Tensor | None,
        norm: Norm | None,
        activation: Activation | None,
    ) -> None:
        self._run, self._threads = library.linear, threads
        parts = 2 if activation == "swiglu" else 1
        self.outputs, self.inputs = len(weight) // parts, weight.shape[1]
        lanes, panel = library.lanes(), library.panel()

        def arrange(rows: Tensor) -> Tensor:
            """Pad to whole panels, with a vector of each part in turn."""
            rows = rows.view(parts, self.outputs, -1)
            rows = pad(rows, (0, 0, 0, -self.outputs % (panel // parts)))
            return rows.view(parts, -1, lanes, rows.shape[2]).transpose(0, 1).flatten(0, 2).contiguous()

        rows, scales = quantize(weight, paired=not library.vnni())
        rows, depth = arrange(rows), rows.shape[1]
        sums = torch.cat([slab.sum(1, dtype=torch.int32) for slab in torch.split(rows, 256)])
        gamma, beta = torch.zeros(2, depth)
        if norm is not None:
            gamma[: self.inputs] = norm.weight
            beta[: self.inputs] = 0 if norm.bias is None else norm.bias
        self._tensors = (  # the structure below points into these
            rows.view(torch.int32).view(-1, panel, depth // 4).transpose(1, 2).contiguous(),
            arrange(scales),
            arrange(torch.zeros(len(weight)) if bias is None else bias.float()),
            sums * ZERO_POINT,
            gamma,
            beta,
        )
        self._layer = _Layer(
            *(tensor.data_ptr() for tensor in self._tensors),
            self.inputs,
            self.outputs,
            depth,
            len(rows) // panel,
            0 if norm is None else 2 if norm.bias is None else 1,
            (None, *get_args(Activation)).index(activation),
            0.0 if norm is None else norm.eps,
        )
        self.address = ctypes.addressof(self._layer)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        (rows, inputs), (stride, step) = x.shape, x.stride()
        if inputs != self.inputs or step != 1 or x.dtype is not torch.float32:
            raise ValueError(f"expected fp32 rows of {self.inputs} adjacent values, not {x.dtype} {x.shape}")
        out = torch.empty(rows, self.outputs, dtype=torch.float32)
        addend = None
        if residual is not None:
            if residual.shape != out.shape or residual.dtype is not out.dtype or not residual.is_contiguous():
                raise ValueError(f"the residual must be contiguous fp32 of {out.shape}")
            addend = residual.data_ptr()
        self._run(self.address, x.data_ptr(), stride, rows, addend, out.data_ptr(), self._threads)
        return out
