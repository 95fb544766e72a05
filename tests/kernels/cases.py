"""Random trees and kernel inputs. Memory that a kernel must not touch is filled with NaN or -77."""

import random
from itertools import accumulate
from typing import NamedTuple

import torch
from hypothesis import strategies as st

from foretell.kernels import GroupTable, TreeBatch

CPU = torch.device("cpu")
MARGIN = 4096
SEEDS = st.integers(0, 2**31)


def chain(nodes):
    return list(range(-1, nodes - 1))


def random_tree(nodes, seed=0):
    """Both deep and bushy: half of the nodes follow the one before."""
    rng = random.Random(seed)
    return [-1, *(rng.choice([node - 1, rng.randrange(node)]) for node in range(1, nodes))]


def forests(max_nodes, max_trees=3):
    return st.lists(st.builds(random_tree, st.integers(1, max_nodes), SEEDS), min_size=1, max_size=max_trees)


def make_batch(trees, prefixes=None, device=CPU):
    """Requests in falling order of their rows, with rows between them that belong to nobody."""
    prefixes = prefixes or [3 + 2 * request for request in range(len(trees))]
    starts, row = [], 1
    for tree, prefix in zip(trees[::-1], prefixes[::-1], strict=True):
        starts.append(row)
        row += prefix + len(tree) + 3
    return TreeBatch(trees, starts[::-1], prefixes, device)


def batch_on(batch, device):
    return TreeBatch(
        batch.trees, [s.kv_start for s in batch.spans], [s.prefix_len for s in batch.spans], device
    )


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def poison(dtype):
    return torch.nan if dtype.is_floating_point else -77


class Guards:
    """The interpreter checks no bounds. A read of a margin spoils the result, and `check` sees a write."""

    def __init__(self):
        self._buffers = []

    def around(self, tensor, device=None):
        size, fill = tensor.numel() + 2 * MARGIN, poison(tensor.dtype)
        self._buffers.append(torch.full((size,), fill, dtype=tensor.dtype, device=device or tensor.device))
        return self._buffers[-1][MARGIN:-MARGIN].view(tensor.shape).copy_(tensor)

    def check(self):
        for buffer in self._buffers:
            margins = torch.cat([buffer[:MARGIN], buffer[-MARGIN:]])
            assert_same(margins, torch.full_like(margins, poison(buffer.dtype)))


def assert_same(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def call(backend, method, *arguments):
    """Call a kernel on guarded copies of CPU arguments, and copy back what it changed."""
    guards, device = Guards(), backend.device

    def place(argument):
        if isinstance(argument, torch.Tensor):
            return guards.around(argument, device)
        if isinstance(argument, TreeBatch):
            batch = batch_on(argument, device)
            for table in ("span_table", "parents", "ancestors"):
                setattr(batch, table, place(getattr(batch, table)))
            return batch
        if isinstance(argument, dict):
            return {node: place(q) for node, q in argument.items()}
        return argument._make(map(place, argument)) if hasattr(argument, "_make") else argument

    placed = [place(argument) for argument in arguments]
    result = getattr(backend, method)(*placed)
    guards.check()
    for argument, copy in zip(arguments, placed, strict=True):
        if isinstance(argument, torch.Tensor):
            argument.copy_(copy)
    return result


def unpadded(paths):
    """The paths as lists, once their padding has been checked."""
    rows, lengths = paths.nodes.tolist(), paths.lengths.tolist()
    assert all(set(row[length:]) <= {-1} for row, length in zip(rows, lengths, strict=True))
    return [row[:length] for row, length in zip(rows, lengths, strict=True)]


def emitted(accepted, batch):
    picks = accepted.picks.tolist()
    return [
        [picks[s.node_start + n] for n in path]
        for s, path in zip(batch.spans, unpadded(accepted.paths), strict=True)
    ]


def assert_same_decisions(actual, expected):
    assert unpadded(actual.paths) == unpadded(expected.paths)
    assert actual.picks.tolist() == expected.picks.tolist()
    torch.testing.assert_close(actual.logprobs.cpu(), expected.logprobs, rtol=1e-5, atol=1e-5)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def group_table(groups, vocabulary, device):
    members = torch.tensor([token for group in groups for token in group], dtype=torch.int64, device=device)
    return GroupTable(torch.tensor([0, *accumulate(map(len, groups))]), members, vocabulary)


class Attention(NamedTuple):
    """The arguments of `tree_attention`."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    cache: torch.Tensor
    batch: TreeBatch

    @classmethod
    def random(cls, batch, heads, kv_heads, size, dtype=torch.float32, cache_dtype=None, seed=0):
        qkv = randn(batch.num_nodes, heads + 2 * kv_heads, size, seed=seed).to(dtype)
        cache = torch.full((2, kv_heads, batch.tree_end, size), torch.nan, dtype=cache_dtype or dtype)
        for _, _, start, prefix in batch.spans:
            cache[:, :, start : start + prefix] = randn(2, kv_heads, prefix, size, seed=seed + start)
        return cls(*qkv.split([heads, kv_heads, kv_heads], 1), cache, batch)


def sampled_drafts(trees, vocabulary, seed, closeness=1.0):
    """Logits, tokens and draft_probs, where each q is p with noise added. One parent in five has no q."""
    batch, generator = make_batch(trees), torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(batch.num_nodes, vocabulary, generator=generator)
    qs = (logits + torch.randn(logits.shape, generator=generator) / closeness).softmax(-1)
    above = [
        s.node_start + max(parent, 0) for s, tree in zip(batch.spans, trees, strict=True) for parent in tree
    ]
    tokens = torch.multinomial(qs[above], 1, generator=generator)[:, 0].int()
    return logits, tokens, batch, {node: qs[node] for node in set(above) if (node + seed) % 5}
