"""Packing a FastConformer's subsampling and blocks for `conformer.c`, and calling it."""

import ctypes
import math
import struct
from collections.abc import Sequence
from ctypes import c_long

import torch
from torch import Tensor
from torch.nn.functional import pad

from foretell.api.errors import ModelError
from foretell.kernels.native.linear import layer_address
from foretell.kernels.torch.conformer import ConformerBlock, Filter, Subsampling

_MAX_STAGES = 4  # as in conformer.c


def _pack_filter(filter: Filter, channels: int) -> list[Tensor]:
    weight = filter.weight.view(channels, -1).T
    return [weight.float().contiguous(), filter.bias.view(channels).float().contiguous()]


def check_contiguous(x: Tensor, rows: int, columns: int) -> int:
    """Check a kernel's input, and return its address."""
    if (
        x.shape != (rows, columns)
        or not rows * columns
        or x.dtype is not torch.float32
        or not x.is_contiguous()
    ):
        raise ValueError(f"expected contiguous fp32 of [{rows}, {columns}], not {x.dtype} {x.shape}")
    return x.data_ptr()


def require(condition: bool, what: str) -> None:
    if not condition:
        raise ModelError(f"the C kernels need {what}; set FORETELL_KERNELS=torch")


class NativeSubsampling:
    def __init__(self, library: ctypes.CDLL, threads: int, model: Subsampling) -> None:
        self._kernel, self._threads, self._model = library.subsample, threads, model
        self._channels = channels = len(model.filters[0].bias)
        require(channels % 16 == 0, "a multiple of 16 subsampling channels")
        require(len(model.filters) <= _MAX_STAGES, f"at most {_MAX_STAGES} stages of subsampling")
        require(all(f.weight.shape[2:] == (3, 3) for f in model.filters), "3x3 subsampling filters")
        self._filters = [_pack_filter(filter, channels) for filter in model.filters]
        layers = [0, *(layer_address(layer, channels, channels) for layer in model.pointwise)]
        fields = [len(layers), channels]
        for (weight, bias), layer in zip(self._filters, layers, strict=True):
            fields += weight.data_ptr(), bias.data_ptr(), layer
        self._struct = (c_long * (2 + 3 * _MAX_STAGES))(*fields)

    def __call__(self, features: Tensor) -> Tensor:
        address = check_contiguous(features, *features.shape)
        frames, mels = (-(-size >> len(self._filters)) for size in features.shape)
        out = torch.empty(frames, mels * self._channels, dtype=torch.float32)
        self._kernel(self._struct, address, *features.shape, out.data_ptr(), self._threads)
        return out


class NativeConformerBlock:
    def __init__(self, library: ctypes.CDLL, threads: int, block: ConformerBlock) -> None:
        self._kernel, self._threads = library.conformer_block, threads
        (heads, positions, head_dim), taps = block.positions.keys.shape, block.depthwise.weight.shape[2]
        size, mlp_size = heads * head_dim, getattr(block.up_proj1, "out_features", 0)
        require(head_dim % 64 == 0 and mlp_size % 16 == 0, "a head size divisible by 64, and an MLP by 16")
        require(taps % 2 == 1, "a convolution of odd size")
        self._size, self._max_frames = size, (positions + 1) // 2
        feed_forward = (size, mlp_size), (mlp_size, size)
        shapes = (
            *feed_forward,
            (size, 3 * size),
            (size, size),
            (size, 2 * size),
            (size, size),
            *feed_forward,
        )
        # The structure points into these. The block's own table of positions is left to be freed.
        self._layers = (
            *(block.up_proj1, block.down_proj1, block.qkv_proj, block.out_proj),
            *(block.pointwise1, block.pointwise2, block.up_proj2, block.down_proj2),
        )
        assert block.norm.bias is not None
        self._tables = _pack_positions(*block.positions, library.panel_width())
        self._tensors = _pack_filter(block.depthwise, size)
        self._tensors += [x.view(size).float().clone() for x in (block.norm.weight, block.norm.bias)]
        self._struct = struct.pack(
            "21qd",
            *(layer_address(layer, *shape) for layer, shape in zip(self._layers, shapes, strict=True)),
            *(*(table.data_ptr() for table in self._tables), self._tables[2].shape[1], positions // 2),
            *(tensor.data_ptr() for tensor in self._tensors),
            *(size, mlp_size, heads, taps, block.norm.eps),
        )

    def __call__(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        address = check_contiguous(x, sum(lengths), self._size)
        if not 0 < min(lengths) <= max(lengths) <= self._max_frames:
            raise ValueError(f"a sequence has 1 to {self._max_frames} frames, and these have {lengths}")
        out, sizes = torch.empty_like(x), (c_long * len(lengths))(*lengths)
        self._kernel(self._struct, address, sizes, len(lengths), out.data_ptr(), self._threads)
        return out


def _pack_positions(keys: Tensor, bias: Tensor, panel_width: int) -> tuple[Tensor, Tensor, Tensor]:
    """The arrays of attention.h's `RelativePositions`."""
    heads, positions, head_dim = keys.shape
    operand_max, padding = math.isqrt(2_100_000_000 // head_dim), -positions % panel_width
    scales = keys.abs().amax((1, 2)).clamp_min_(1e-20) / operand_max
    shorts = pad((keys / scales[:, None, None]).round_().short(), (0, 0, 0, padding)).contiguous()
    panels = shorts.view(torch.int32).view(heads, -1, panel_width, head_dim // 2).mT.contiguous()
    return panels, scales, pad(bias.view(heads, positions).float(), (0, padding)).contiguous()
