"""Checks of a launch's arguments. A Triton kernel itself checks no bounds, types or strides."""

import torch
from torch import Tensor


def check_tensor(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype = torch.int32) -> None:
    """The last axis must also be contiguous. Making it so here would hide a copy."""
    if tensor.shape != shape or tensor.dtype != dtype or (shape[-1] > 1 and tensor.stride(-1) != 1):
        raise ValueError(
            f"{name} must be {dtype} of {list(shape)} with a contiguous last axis, "
            f"not {tensor.dtype} of {list(tensor.shape)} with strides {tensor.stride()}"
        )
