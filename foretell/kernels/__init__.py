"""Kernels that verify draft trees: attention, acceptance and KV compaction, with the int8 layer beside them.

`select_backend` returns one set of implementations: torch anywhere, Triton on CUDA, or C on an x86 CPU.
"""

from foretell.kernels.acceptance import Accepted, Paths, Sampling
from foretell.kernels.backend import Backend
from foretell.kernels.batch import TreeBatch
from foretell.kernels.groups import GroupTable
from foretell.kernels.linear import Linear, Norm
from foretell.kernels.selection import select_backend

__all__ = [
    "Accepted",
    "Backend",
    "GroupTable",
    "Linear",
    "Norm",
    "Paths",
    "Sampling",
    "TreeBatch",
    "select_backend",
]
