"""The input of one verification pass (every request's draft tree, packed end to end), and its result."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

MAX_BATCH = 64
"""The most requests that the scheduler puts in a pass."""


def upload(values: ArrayLike, device: torch.device) -> Tensor:
    """Integers as int32 on a device. Unlike `torch.tensor` or a list as an index, it waits for no GPU."""
    return torch.from_numpy(np.array(values, dtype=np.int32)).to(device, non_blocking=True)


class Span(NamedTuple):
    """Where one request lies among the packed nodes and in the KV cache."""

    node_start: int
    num_nodes: int
    kv_start: int
    prefix_len: int
    """Committed KV rows, which every node attends to. Node `i` goes to row `kv_start + prefix_len + i`."""

    @property
    def node_slice(self) -> slice:
        return slice(self.node_start, self.node_start + self.num_nodes)


class TreeBatch:
    """Trees as parent arrays: node 0 is the root, with parent -1, and a parent comes before its children.

    The batch is held in lists on the host. Each tensor is built on first use, so a back end pays only for
    those that it reads.
    """

    def __init__(
        self,
        trees: Sequence[Sequence[int]],
        starts: Sequence[int],
        prefixes: Sequence[int],
        device: torch.device,
    ) -> None:
        """`starts` has each request's first KV row, and `prefixes` its number of committed rows."""
        self.trees = trees
        self.device = device
        self.spans: list[Span] = []
        self.depths: list[int] = []
        for tree, kv_start, prefix_len in zip(trees, starts, prefixes, strict=True):
            if not tree or tree[0] != -1 or not all(0 <= tree[i] < i for i in range(1, len(tree))):
                raise ValueError(f"not a tree with its root first and parents before children: {tree}")
            if kv_start < 0 or prefix_len < 0:
                raise ValueError(f"negative start or prefix: {kv_start}, {prefix_len}")
            depths = [0]
            for parent in tree[1:]:
                depths.append(depths[parent] + 1)
            self.spans.append(Span(len(self.depths), len(tree), kv_start, prefix_len))
            self.depths += depths
        self.num_nodes = len(self.depths)
        self.max_depth = max(self.depths)

    @cached_property
    def has_branches(self) -> bool:
        """Whether any tree is more than a chain. A chain's accepted KV rows need no compaction."""
        return any(self.depths[s.node_start + s.num_nodes - 1] != s.num_nodes - 1 for s in self.spans)

    @cached_property
    def prefix_end(self) -> int:
        """One past the last committed KV row."""
        return max(s.kv_start + s.prefix_len for s in self.spans)

    @cached_property
    def tree_end(self) -> int:
        """One past the last KV row that a node is written to."""
        return max(s.kv_start + s.prefix_len + s.num_nodes for s in self.spans)

    @cached_property
    def node_bucket(self) -> int:
        """The largest tree's size, rounded up to a power of two so that many batches share a launch shape."""
        return 1 << (max(s.num_nodes for s in self.spans) - 1).bit_length()

    @cached_property
    def prefix_bucket(self) -> int:
        """The longest prefix, rounded up to a power of two."""
        return 1 << max(max(s.prefix_len for s in self.spans) - 1, 0).bit_length()

    @cached_property
    def span_table(self) -> Tensor:
        """int32 [requests, 4]: the fields of `Span`."""
        return upload(self.spans, self.device)

    @cached_property
    def parents(self) -> Tensor:
        """int32 [nodes]: each node's parent, numbered within its request."""
        return upload([parent for tree in self.trees for parent in tree], self.device)

    @cached_property
    def positions(self) -> Tensor:
        """int32 [nodes]: each node's position in its sequence. It follows depth, so siblings share one."""
        return upload(self.list_positions(), self.device)

    def list_positions(self) -> list[int]:
        return [s.prefix_len + depth for s in self.spans for depth in self.depths[s.node_slice]]

    @property
    def ancestor_words(self) -> int:
        return max(self.node_bucket // 64, 1)

    @cached_property
    def ancestors(self) -> Tensor:
        """int64 [nodes, words]: a bit mask for each node, with the bits of itself and its ancestors set."""
        table = torch.frombuffer(self.pack_ancestors(self.ancestor_words), dtype=torch.int64)
        return table.view(self.num_nodes, -1).to(self.device, non_blocking=True)

    def pack_ancestors(self, num_words: int) -> bytearray:
        packed = bytearray()
        for tree in self.trees:
            masks = [1]
            for node in range(1, len(tree)):
                masks.append(masks[tree[node]] | 1 << node)
            packed += b"".join(mask.to_bytes(8 * num_words, "little") for mask in masks)
        return packed

    @cached_property
    def masks(self) -> list[Tensor]:
        """Each request's attention mask, bool [nodes, prefix_len + nodes]."""
        masks = []
        for tree, (_, num_nodes, _, prefix_len) in zip(self.trees, self.spans, strict=True):
            mask = np.eye(num_nodes, prefix_len + num_nodes, prefix_len, dtype=bool)
            mask[0, :prefix_len] = True
            for node in range(1, num_nodes):
                mask[node] |= mask[tree[node]]
            masks.append(torch.from_numpy(mask).to(self.device))
        return masks


class Paths(NamedTuple):
    """The accepted path of each request."""

    nodes: Tensor
    """int32 [requests, max_depth + 1]: node numbers within the request, root first, padded with -1."""
    lengths: Tensor
    """int32 [requests], at least 1: the root is always on the path."""

    @classmethod
    def pack(cls, paths: Sequence[Sequence[int]], batch: TreeBatch) -> "Paths":
        nodes = np.full((len(paths), batch.max_depth + 1), -1, dtype=np.int32)
        lengths = np.empty(len(paths), dtype=np.int32)
        for request, path in enumerate(paths):
            nodes[request, : len(path)], lengths[request] = path, len(path)
        return cls(torch.from_numpy(nodes).to(batch.device), torch.from_numpy(lengths).to(batch.device))


class Accepted(NamedTuple):
    """The result of an acceptance rule. A request's new tokens are the `picks` of the nodes on its path."""

    paths: Paths
    picks: Tensor
    """int32 [nodes]: the token after each node. On a path the rule chose it, and elsewhere the target."""
    logprobs: Tensor
    """fp32 [nodes]: the log-probability of each of those tokens, at temperature 1 with no top-k or top-p."""

    def read(self) -> tuple[list[list[int]], list[int], list[float]]:
        """The padded paths, the picks and their log-probabilities. From a GPU they come in one transfer."""
        paths, picks, logprobs = self.paths.nodes, self.picks, self.logprobs
        if picks.is_cuda:
            joined = torch.cat([picks, logprobs.view(torch.int32), paths.flatten()]).cpu()
            picks, bits, nodes = joined.split_with_sizes([len(picks), len(picks), paths.numel()])
            paths, logprobs = nodes.view(paths.shape), bits.view(torch.float32)
        return paths.tolist(), picks.tolist(), logprobs.tolist()
