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
class ModelShape:
    """A model's shape, and the passes to time on it."""

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate_size: int
    vocab_size: int
    group_size: int
    passes: tuple[tuple[int, int, int], ...]
    """(requests, nodes, prefix)"""


SEVEN_B = ModelShape(28, 28, 4, 128, 18_944, 152_064, 140, ((1, 16, 1024), (1, 64, 8192), (16, 16, 2048)))
SMOKE = ModelShape(2, 2, 1, 64, 64, 300, 5, ((2, 4, 20),))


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

    model: ModelShape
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

    def sampled_drafts(self, batch: TreeBatch) -> tuple[Tensor, Tensor, dict[int, Tensor]]:
        """Logits, and tokens drawn from a q near p, with those q."""
        logits = 4 * self.random(batch.num_nodes, self.model.vocab_size)
        qs = (logits + self.random(*logits.shape) / 2).float().softmax(-1)
        parents = [
            s.node_start + max(p, 0) for s, tree in zip(batch.spans, batch.trees, strict=True) for p in tree
        ]
        return logits, torch.multinomial(qs[parents], 1)[:, 0].int(), {node: qs[node] for node in parents}

    def samplings(self, sampling: Sampling) -> list[Sampling]:
        return [replace(sampling, seed=seed) for seed in range(self.requests)]

    def against_torch(self, label: str, run: Callable[[Backend], object], traffic: int) -> Case:
        return Case(label, partial(run, self.triton), partial(run, self.torch), traffic)


def attention(p: Pass) -> Iterator[Case]:
    """The baseline is one batched call, with grouped heads folded into rows so that SDPA can fuse it.

    It does not pay for that folding, for its mask or for writing the new KV rows.
    """
    (heads, kv_heads, size), batch = (p.model.heads, p.model.kv_heads, p.model.head_dim), p.batch()
    q, k, v = p.random(batch.num_nodes, heads + 2 * kv_heads, size).split_with_sizes(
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


def sampling(p: Pass) -> Iterator[Case]:
    batch = p.batch()
    logits, _, _ = p.sampled_drafts(batch)

    def run(samplings: list[Sampling], backend: Backend) -> object:
        return backend.pick_tokens(logits, batch, samplings)

    for label, params in [
        ("greedy", Sampling()),
        ("sampled", Sampling(0.8)),
        ("top-k and top-p", Sampling(0.8, top_k=50, top_p=0.9)),
    ]:
        yield p.against_torch(label, partial(run, p.samplings(params)), logits.nbytes)


def rejection_sampling(p: Pass) -> Iterator[Case]:
    batch, samplings = p.batch(), p.samplings(Sampling(1.0))
    logits, tokens, qs = p.sampled_drafts(batch)
    yield p.against_torch(
        "tree", lambda b: b.accept_rejection(logits, tokens, batch, samplings, qs), logits.nbytes
    )

    chains, size = p.batch(chains=True), p.model.group_size
    chain_logits, chain_tokens, chain_qs = p.sampled_drafts(chains)
    seeds = torch.arange(p.model.vocab_size, device=batch.device)
    members = (seeds[:, None] + 31 * seeds[:size]).flatten() % len(seeds)
    table = GroupTable(torch.arange(len(seeds) + 1) * size, members, len(seeds))
    yield p.against_torch(
        f"chain, {size} a group",
        lambda b: b.accept_groups(chain_logits, chain_tokens, chains, samplings, chain_qs, table),
        logits.nbytes,
    )


def verify_tree(p: Pass) -> Iterator[Case]:
    batch, samplings = p.batch(), p.samplings(Sampling())
    logits, tokens, _ = p.sampled_drafts(batch)
    picks, _ = p.torch.pick_tokens(logits, batch, samplings)
    yield p.against_torch("exact", lambda b: b.accept_exact(tokens, picks, batch), 2 * tokens.nbytes)
    arguments = logits, tokens, batch, samplings, torch.full_like(tokens, 9), range(p.model.vocab_size)
    yield p.against_torch(
        "tolerance, with greedy sampling", lambda b: b.accept_tolerance(*arguments), logits.nbytes
    )


def kv_compaction(p: Pass) -> Iterator[Case]:
    """The worst case: the path to each tree's last node."""
    batch, accepted = p.batch(), []
    for tree in batch.trees:
        path = [len(tree) - 1]
        while path[0]:
            path.insert(0, tree[path[0]])
        accepted.append(path)
    caches, paths = (
        p.random(p.model.layers, 2, p.model.kv_heads, batch.tree_end, p.model.head_dim),
        Paths.pack(accepted, batch),
    )
    moved = sum(node != depth for path in accepted for depth, node in enumerate(path))
    yield p.against_torch(
        f"{moved} rows",
        lambda b: b.compact(caches, batch, paths),
        2 * moved * caches.nbytes // batch.tree_end,
    )


KERNELS = (attention, sampling, verify_tree, rejection_sampling, kv_compaction)


def model_step(p: Pass) -> Callable[[], Tensor]:
    """A decoder's matmuls and attention, without its norms and rotations, which would only lengthen the step.

    All layers share one layer's weights. Those are far larger than a GPU's cache, so the traffic is the same.
    """
    model, batch, hidden_size = p.model, p.batch(), p.model.heads * p.model.head_dim
    parts = [model.heads, model.kv_heads, model.kv_heads]
    qkv, out, down, head = (
        p.triton.linear(p.random(outputs, inputs) / inputs)
        for outputs, inputs in [
            (sum(parts) * model.head_dim, hidden_size),
            (hidden_size, hidden_size),
            (hidden_size, model.intermediate_size),
            (model.vocab_size, hidden_size),
        ]
    )
    up = p.triton.linear(
        p.random(2 * model.intermediate_size, hidden_size) / hidden_size, activation="swiglu"
    )
    inputs, cache = (
        p.random(batch.num_nodes, hidden_size),
        p.random(2, model.kv_heads, batch.tree_end, model.head_dim),
    )

    def step() -> Tensor:
        x = inputs
        for _ in range(model.layers):
            q, k, v = qkv(x).view(batch.num_nodes, -1, model.head_dim).split_with_sizes(parts, 1)
            x = out(p.triton.tree_attention(q, k, v, cache, batch), x)
            x = down(up(x), x)
        return head(x)

    return step
