"""A kernel trusts its pointers, so what it assumes is checked before the launch."""

import torch
from torch import Tensor

from foretell.kernels.batch import TreeBatch


def check_rows(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    """The last axis must be adjacent in memory. Making it so here would hide a copy."""
    if tensor.shape != shape or tensor.dtype != dtype or (shape[-1] > 1 and tensor.stride(-1) != 1):
        raise ValueError(
            f"{name} must be {dtype} of {list(shape)} with adjacent values in its last axis, "
            f"not {tensor.dtype} of {list(tensor.shape)} with strides {tensor.stride()}"
        )


def check_per_node(name: str, tensor: Tensor, batch: TreeBatch) -> None:
    check_rows(name, tensor, (batch.nodes,), torch.int32)
