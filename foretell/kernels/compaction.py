"""KV compaction, torch path."""

from torch import Tensor

from foretell.kernels.acceptance import Paths
from foretell.kernels.batch import TreeBatch


def compact(caches: Tensor, batch: TreeBatch, paths: Paths) -> None:
    """Move each path's rows to just after its prefix. `caches` is [layers, 2, kv_heads, rows, size]."""
    for span, nodes, length in zip(batch.spans, paths.nodes.tolist(), paths.lengths.tolist(), strict=True):
        base = span.start + span.prefix
        # A path's node numbers ascend, so in this order no row is overwritten before it is read.
        for depth, node in enumerate(nodes[:length]):
            if node != depth:
                caches[:, :, :, base + depth] = caches[:, :, :, base + node]
