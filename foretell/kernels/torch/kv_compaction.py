"""KV compaction: after a tree is verified, the accepted path's KV rows are made contiguous."""

from torch import Tensor

from foretell.kernels.batch import Paths, TreeBatch


def compact(kv_caches: Tensor, batch: TreeBatch, paths: Paths) -> None:
    """Move each path's rows to just after its prefix, in [layers, 2, kv_heads, rows, head_dim]."""
    for span, nodes, length in zip(batch.spans, paths.nodes.tolist(), paths.lengths.tolist(), strict=True):
        root_row = span.kv_start + span.prefix_len
        # A path's node numbers ascend, so in this order no row is overwritten before it is read.
        for depth, node in enumerate(nodes[:length]):
            if node != depth:
                kv_caches[:, :, :, root_row + depth] = kv_caches[:, :, :, root_row + node]
