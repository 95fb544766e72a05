"""CUDA graphs of a decoder's layers. A small model's pass is otherwise nearly all the cost of launches.

A graph repeats its launches with the same shapes and addresses. So a pass is padded to a bucket, a power of
two of requests and of nodes, and its inputs are copied into that bucket's buffers. A padding request has no
nodes, and a padding node is in no request. Attention skips both, and all else treats each row by itself.
"""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foretell.kernels import TreeBatch
from foretell.kernels.batch import MAX_BATCH
from foretell.models.target import Output

MAX_NODES = 256  # a larger pass has enough arithmetic to hide its launches
_PREFIX_BUCKET = 2048  # attention is split as if for so many rows, and is right for any number


class StaticBatch(TreeBatch):
    """A bucket's layout, with what the Triton attention and RoPE read in one buffer. It starts empty."""

    def __init__(self, requests: int, nodes: int, device: torch.device) -> None:
        super().__init__([[-1]] * requests, [0] * requests, [0] * requests, device)
        self.num_nodes, self.node_bucket, self.prefix_bucket = nodes, nodes, _PREFIX_BUCKET
        self._sizes = [4 * requests, 2 * self.ancestor_words * nodes, nodes]
        self._buffer = torch.zeros(sum(self._sizes), dtype=torch.int32, device=device)
        spans, ancestors, self.positions = self._buffer.split_with_sizes(self._sizes)
        self.span_table, self.ancestors = spans.view(requests, 4), ancestors.view(torch.int64).view(nodes, -1)

    def load(self, batch: TreeBatch) -> None:
        """Take another batch's layout, in one copy."""
        ancestors = np.frombuffer(batch.pack_ancestors(self.ancestor_words), np.int32)
        tables = np.ravel(batch.spans), ancestors, np.array(batch.list_positions())
        host, start = np.zeros(len(self._buffer), np.int32), 0
        for table, size in zip(tables, self._sizes, strict=True):
            host[start : start + len(table)] = table
            start += size
        self._buffer.copy_(torch.from_numpy(host), non_blocking=True)


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    batches: list[StaticBatch]
    output: Output


class GraphedLayers:
    """Layers that are replayed from a graph, unless the pass is too large for one.

    `layers` takes [nodes, hidden_size] and `num_batches` layouts. It must neither upload nor read a tensor.
    """

    def __init__(self, layers: Callable[..., Output], like: Tensor, num_batches: int = 1) -> None:
        """Captures every bucket. `like` has the width, type and device of the layers' input."""
        self._layers, self._x = layers, like.new_zeros(MAX_NODES, like.shape[-1])
        self._graphs: dict[tuple[int, int], _Graph] = {}
        pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream(like.device)  # type: ignore[no-untyped-call]
        # The largest come first, and the others reuse their memory.
        for nodes, requests in product(_buckets(MAX_NODES), _buckets(MAX_BATCH)):
            if requests > nodes:
                continue
            batches = [StaticBatch(requests, nodes, like.device) for _ in range(num_batches)]
            x, graph = self._x[:nodes], torch.cuda.CUDAGraph()
            with torch.cuda.device(like.device):
                torch.cuda.synchronize()
                with torch.cuda.stream(stream):  # A first launch loads kernels, which cannot be captured.
                    layers(x, *batches)
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    output = layers(x, *batches)
            self._graphs[requests, nodes] = _Graph(graph, batches, output)

    def __call__(self, x: Tensor, *batches: TreeBatch) -> Output:
        nodes = len(x)
        if (bucket := self._graphs.get((_round_up(len(batches[0].spans)), _round_up(nodes)))) is None:
            return self._layers(x, *batches)
        self._x[:nodes] = x
        for static, batch in zip(bucket.batches, batches, strict=True):
            static.load(batch)
        bucket.graph.replay()
        # These are copies, since drafters keep them and the next replay overwrites the graph's own.
        return Output._make(None if tensor is None else tensor[:nodes].clone() for tensor in bucket.output)


def _buckets(largest: int) -> list[int]:
    return [largest >> shift for shift in range(largest.bit_length())]


def _round_up(size: int) -> int:
    return 1 << (size - 1).bit_length()
