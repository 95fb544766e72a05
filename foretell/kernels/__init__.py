"""Kernels that verify draft trees: attention, acceptance and KV compaction, with the int8 layer beside them.

`select_backend` returns one set of implementations: torch anywhere, Triton on CUDA, or C on an x86 CPU.
"""

from foretell.kernels.acceptance import Sampling
from foretell.kernels.backend import Backend
from foretell.kernels.batch import TreeBatch
from foretell.kernels.linear import Linear, Norm
from foretell.kernels.selection import select_backend

__all__ = ["Backend", "Linear", "Norm", "Sampling", "TreeBatch", "select_backend"]
