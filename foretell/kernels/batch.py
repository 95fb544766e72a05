"""The layout of one pass: every request's tree, packed end to end, and where its KV rows live."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Span(NamedTuple):
    """One request. It owns packed nodes `[first, first + nodes)` and cache rows from `start` on."""

    first: int
    nodes: int
    start: int
    prefix: int
    """Committed rows, which every node sees. Node `i` is written to row `start + prefix + i`."""


class TreeBatch:
    """Trees as parent arrays: node 0 is the root, with parent -1, and a parent comes before its children.

    Lists on the host are the truth. Each tensor is made on first use, so a back end pays for those it reads.
    """

    def __init__(
        self,
        trees: Sequence[Sequence[int]],
        starts: Sequence[int],
        prefixes: Sequence[int],
        device: torch.device,
    ) -> None:
        self.trees = trees
        self.device = device
        self.spans: list[Span] = []
        self.depths: list[int] = []
        for tree, start, prefix in zip(trees, starts, prefixes, strict=True):
            if not tree or tree[0] != -1 or not all(0 <= tree[i] < i for i in range(1, len(tree))):
                raise ValueError(f"not a tree with its root first and parents before children: {tree}")
            if start < 0 or prefix < 0:
                raise ValueError(f"negative start or prefix: {start}, {prefix}")
            depths = [0]
            for parent in tree[1:]:
                depths.append(depths[parent] + 1)
            self.spans.append(Span(len(self.depths), len(tree), start, prefix))
            self.depths += depths
        self.nodes = len(self.depths)
        self.max_depth = max(self.depths)

    @cached_property
    def branches(self) -> bool:
        """Whether any tree is more than a chain. A chain's accepted rows are already in place."""
        return any(self.depths[s.first + s.nodes - 1] != s.nodes - 1 for s in self.spans)

    @cached_property
    def prefix_end(self) -> int:
        """One past the last committed row."""
        return max(s.start + s.prefix for s in self.spans)

    @cached_property
    def tree_end(self) -> int:
        """One past the last row that a node is written to."""
        return max(s.start + s.prefix + s.nodes for s in self.spans)

    @cached_property
    def node_bucket(self) -> int:
        """The largest tree's size, rounded up to a power of two so that many batches share a launch shape."""
        return 1 << (max(s.nodes for s in self.spans) - 1).bit_length()

    @cached_property
    def prefix_bucket(self) -> int:
        """The longest prefix, rounded up likewise."""
        return 1 << max(max(s.prefix for s in self.spans) - 1, 0).bit_length()

    @cached_property
    def span_table(self) -> Tensor:
        """int32 [requests, 4]: the fields of `Span`."""
        return self._tensor(self.spans)

    @cached_property
    def parents(self) -> Tensor:
        """int32 [nodes], counted within each request."""
        return self._tensor([parent for tree in self.trees for parent in tree])

    @cached_property
    def positions(self) -> Tensor:
        """int32 [nodes]: each node's place in its sequence. It follows depth, so siblings share one."""
        return self._tensor([s.prefix + self.depths[s.first + i] for s in self.spans for i in range(s.nodes)])

    @cached_property
    def ancestors(self) -> Tensor:
        """int64 [nodes, words]: bit `j % 64` of word `j // 64` is set if the node is `j` or is below it."""
        words, packed = max(self.node_bucket // 64, 1), bytearray()
        for tree in self.trees:
            lines = [1]
            for node in range(1, len(tree)):
                lines.append(lines[tree[node]] | 1 << node)
            packed += b"".join(line.to_bytes(8 * words, "little") for line in lines)
        table = torch.frombuffer(packed, dtype=torch.int64).view(self.nodes, words)
        return table.to(self.device, non_blocking=True)

    @cached_property
    def masks(self) -> list[Tensor]:
        """For each request, bool [nodes, prefix + nodes]: the rows that each node sees."""
        masks = []
        for tree, span in zip(self.trees, self.spans, strict=True):
            mask = np.eye(span.nodes, span.prefix + span.nodes, span.prefix, dtype=bool)
            mask[0, : span.prefix] = True
            for node in range(1, span.nodes):
                mask[node] |= mask[tree[node]]
            masks.append(torch.from_numpy(mask).to(self.device))
        return masks

    def _tensor(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.from_numpy(np.array(values, dtype=np.int32)).to(self.device, non_blocking=True)
