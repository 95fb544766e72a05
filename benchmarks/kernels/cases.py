"""What is timed. Each function has the name of its kernel and of that kernel's test file."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from foretell.kernels import Backend, GroupTable, Paths, Sampling, TreeBatch


@dataclass(frozen=True)
class Scale:
    """A model's shape, and the passes to time on it."""

    layers: int
    heads: int
    kv_heads: int
    size: int
    inner: int
    vocabulary: int
    group_size: int
    passes: tuple[tuple[int, int, int], ...]
    """(requests, nodes, prefix)"""


SEVEN_B = Scale(28, 28, 4, 128, 18_944, 152_064, 140, ((1, 16, 1024), (1, 64, 8192), (16, 16, 2048)))
SMOKE = Scale(2, 2, 1, 64, 64, 300, 5, ((2, 4, 20),))


@dataclass(frozen=True)
class Case:
    label: str
    kernel: Callable[[], object]
    baseline: Callable[[], object]
    traffic: int
    """The fewest bytes that any implementation must move."""


@dataclass(frozen=True)
class Pass:
    """Random inputs for one pass."""

    scale: Scale
    triton: Backend
    torch: Backend
    requests: int
    nodes: int
    prefix: int

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.triton.dtype, device=self.triton.device)

    def batch(self, chains: bool = False) -> TreeBatch:
        """Trees differ between requests, and are about half as deep as they are large."""
        rng, rows = random.Random(0), self.prefix + self.nodes
        trees = [
            [-1, *(n - 1 if chains else rng.randrange(max(n - 3, 0), n) for n in range(1, self.nodes))]
            for _ in range(self.requests)
        ]
        return TreeBatch(
            trees, range(0, self.requests * rows, rows), [self.prefix] * self.requests, self.triton.device
        )

    def verified(self, batch: TreeBatch) -> tuple[Tensor, Tensor, dict[int, Tensor]]:
        """Logits, and tokens drawn from a q near p, with those q."""
        logits = 4 * self.random(batch.nodes, self.scale.vocabulary)
        qs = (logits + self.random(*logits.shape) / 2).float().softmax(-1)
        above = [s.first + max(p, 0) for s, tree in zip(batch.spans, batch.trees, strict=True) for p in tree]
        return logits, torch.multinomial(qs[above], 1)[:, 0].int(), {node: qs[node] for node in above}

    def samplings(self, sampling: Sampling) -> list[Sampling]:
        return [replace(sampling, seed=seed) for seed in range(self.requests)]

    def against_torch(self, label: str, run: Callable[[Backend], object], traffic: int) -> Case:
        return Case(label, partial(run, self.triton), partial(run, self.torch), traffic)


def attention(p: Pass) -> Iterator[Case]:
    """The baseline is one batched call, with grouped heads folded into rows so that SDPA can fuse it.

    It does not pay for that folding, for its mask or for writing the new KV rows.
    """
    (heads, kv_heads, size), batch = (p.scale.heads, p.scale.kv_heads, p.scale.size), p.batch()
    q, k, v = p.random(batch.nodes, heads + 2 * kv_heads, size).split_with_sizes(
        [heads, kv_heads, kv_heads], 1
    )
    cache = p.random(2, kv_heads, batch.tree_end, size)
    kernel = partial(p.triton.tree_attention, q, k, v, cache, batch)
    ours = kernel().view(p.requests, p.nodes, kv_heads, -1, size).transpose(1, 2).flatten(2, 3)

    folded = q.reshape(p.requests, p.nodes, kv_heads, -1, size).transpose(1, 2).flatten(2, 3).contiguous()
    keys, values = cache.view(2, kv_heads, p.requests, -1, size).transpose(1, 2).contiguous()
    hidden = ~torch.stack(batch.masks).repeat_interleave(heads // kv_heads, 1)[:, None]
    mask = torch.zeros_like(hidden, dtype=q.dtype).masked_fill(hidden, -torch.inf)
    baseline = partial(scaled_dot_product_attention, folded, keys, values, mask)
    torch.testing.assert_close(ours, baseline(), rtol=3e-2, atol=3e-2)
    yield Case("tree, against masked SDPA", kernel, baseline, cache.nbytes + 2 * q.nbytes)
    yield p.against_torch("cross", lambda b: b.cross_attention(q, cache, batch), cache.nbytes + 2 * q.nbytes)


def acceptance(p: Pass) -> Iterator[Case]:
    batch = p.batch()
    logits, tokens, _ = p.verified(batch)

    def run(samplings: list[Sampling], backend: Backend) -> Paths:
        return backend.accept_exact(tokens, backend.pick_tokens(logits, batch, samplings)[0], batch)

    for label, sampling in [
        ("greedy", Sampling()),
        ("sampled", Sampling(0.8)),
        ("top-k and top-p", Sampling(0.8, top_k=50, top_p=0.9)),
    ]:
        yield p.against_torch(label, partial(run, p.samplings(sampling)), logits.nbytes)


def rejection(p: Pass) -> Iterator[Case]:
    batch, samplings = p.batch(), p.samplings(Sampling(1.0))
    logits, tokens, qs = p.verified(batch)
    yield p.against_torch(
        "tree", lambda b: b.accept_rejection(logits, tokens, batch, samplings, qs), logits.nbytes
    )


def groups(p: Pass) -> Iterator[Case]:
    batch, samplings, size = p.batch(chains=True), p.samplings(Sampling(1.0)), p.scale.group_size
    logits, tokens, qs = p.verified(batch)
    seeds = torch.arange(p.scale.vocabulary, device=batch.device)
    members = (seeds[:, None] + 31 * seeds[:size]).flatten() % len(seeds)
    table = GroupTable(torch.arange(len(seeds) + 1) * size, members, len(seeds))
    yield p.against_torch(
        f"chain, {size} a group",
        lambda b: b.accept_groups(logits, tokens, batch, samplings, qs, table),
        logits.nbytes,
    )


def tolerance(p: Pass) -> Iterator[Case]:
    batch, samplings = p.batch(), p.samplings(Sampling())
    logits, tokens, _ = p.verified(batch)
    arguments = logits, tokens, batch, samplings, torch.full_like(tokens, 9), range(p.scale.vocabulary)
    yield p.against_torch("greedy", lambda b: b.accept_tolerance(*arguments), logits.nbytes)


def compaction(p: Pass) -> Iterator[Case]:
    """The worst case: the path to each tree's last node."""
    batch, lines = p.batch(), []
    for tree in batch.trees:
        line = [len(tree) - 1]
        while line[0]:
            line.insert(0, tree[line[0]])
        lines.append(line)
    caches, paths = (
        p.random(p.scale.layers, 2, p.scale.kv_heads, batch.tree_end, p.scale.size),
        Paths.pack(lines, batch),
    )
    moved = sum(node != depth for line in lines for depth, node in enumerate(line))
    yield p.against_torch(
        f"{moved} rows",
        lambda b: b.compact(caches, batch, paths),
        2 * moved * caches.nbytes // batch.tree_end,
    )


KERNELS = (attention, acceptance, rejection, groups, tolerance, compaction)


def model_step(p: Pass) -> Callable[[], Tensor]:
    """A decoder's matmuls and attention, without its norms and rotations, which would only lengthen the step.

    All layers share one layer's weights. Those are far larger than a GPU's cache, so the traffic is the same.
    """
    scale, batch, width = p.scale, p.batch(), p.scale.heads * p.scale.size
    parts = [scale.heads, scale.kv_heads, scale.kv_heads]
    qkv, out, down, head = (
        p.triton.linear(p.random(outputs, inputs) / inputs)
        for outputs, inputs in [
            (sum(parts) * scale.size, width),
            (width, width),
            (width, scale.inner),
            (scale.vocabulary, width),
        ]
    )
    up = p.triton.linear(p.random(2 * scale.inner, width) / width, activation="swiglu")
    inputs, cache = p.random(batch.nodes, width), p.random(2, scale.kv_heads, batch.tree_end, scale.size)

    def step() -> Tensor:
        x = inputs
        for _ in range(scale.layers):
            q, k, v = qkv(x).view(batch.nodes, -1, scale.size).split_with_sizes(parts, 1)
            x = out(p.triton.tree_attention(q, k, v, cache, batch), x)
            x = down(up(x), x)
        return head(x)

    return step
