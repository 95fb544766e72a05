"""Kernels that verify draft trees (attention, acceptance and KV compaction), and fused int8 linear layers.

`select_backend` returns one set of implementations: `torch/` runs anywhere and is the reference, `triton/`
runs on CUDA, and `native/` is C for x86 CPUs.
"""

from foretell.kernels.backend import Backend
from foretell.kernels.batch import Accepted, Paths, TreeBatch
from foretell.kernels.selection import select_backend
from foretell.kernels.torch.linear import Activation, Linear, LinearWeights, Norm, Rounding
from foretell.kernels.torch.rejection_sampling import GroupTable
from foretell.kernels.torch.sampling import Sampling

__all__ = [
    "Accepted",
    "Activation",
    "Backend",
    "GroupTable",
    "Linear",
    "LinearWeights",
    "Norm",
    "Paths",
    "Rounding",
    "Sampling",
    "TreeBatch",
    "select_backend",
]
