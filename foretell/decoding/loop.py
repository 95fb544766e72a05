"""The decode loop. `DecodeLoop.step` is one turn of it, for every stream at once."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foretell.decoding.draft import Draft, Verdict
from foretell.decoding.generation import Generation
from foretell.decoding.sizing import MAX_NODES, Offer, PassCost, choose
from foretell.kernels import Sampling, TreeBatch
from foretell.models.target import Output, State, Target

PREFILL_TOKENS = 128
"""About the most prompt tokens in one pass, so that a long prompt does not stall the other streams."""


class DecodeLoop:
    def __init__(self, target: Target[Any], cost: PassCost) -> None:
        self.target = target
        self.cost = cost

    def run(self, *generations: Generation) -> None:
        """Step until all have finished. A server uses `Engine`, which lets streams join between steps."""
        while running := [g for g in generations if not g.finished]:
            self.step(running)

    def step(self, generations: Sequence[Generation]) -> None:
        """One pass of the target. It adds at least one token to each generation that is past its prompt."""
        backend = self.target.backend

        # A trunk is the real tokens that are not cached yet: the newest one, or a piece of the prompt.
        unseen = {g: g.tokens[g.state.cache.length :] for g in generations}
        share = max(PREFILL_TOKENS // max(sum(len(tokens) > 1 for tokens in unseen.values()), 1), 16)
        trunks = {g: tokens[:share] for g, tokens in unseen.items()}
        ready = [g for g in generations if len(unseen[g]) <= share]

        # Draft.
        drafts, expenses = self._draft(ready, sum(map(len, trunks.values())))

        # Verify.
        rows = [(g.state, trunks[g], drafts.get(g, Draft())) for g in generations]
        batch, tokens, output = verify(self.target, rows)
        for g in generations:
            g.state.cache.length += len(trunks[g]) - (g in drafts)
        if not ready:
            return
        if batch.nodes > sum(len(draft) + 1 for draft in drafts.values()):
            # Only a trunk's last token and the draft after it need logits.
            keep = [
                node
                for g, span in zip(generations, batch.spans, strict=True)
                if g in drafts
                for node in range(span.first + len(trunks[g]) - 1, span.first + span.nodes)
            ]
            batch = _layout(self.target, [(g.state, trunks[g][-1:], drafts[g]) for g in ready])
            tokens = tokens[keep]
            output = Output(output.hidden[keep], None if output.features is None else output.features[keep])
        logits = self.target.logits(output.hidden)
        owned = [slice(span.first, span.first + span.nodes) for span in batch.spans]
        for g, own in zip(ready, owned, strict=True):
            if g.logit_rule is not None:
                g.logit_rule(logits[own], g.output, drafts[g])

        # Accept.
        picks, logprobs = backend.pick_tokens(logits, batch, [g.sampling for g in ready])
        paths = backend.accept_exact(tokens, picks, batch)

        # Commit. Rejected rows stay where they are, past the cache's length.
        if batch.branches:
            backend.compact(self.target.pool.tensor, batch, paths)
        all_picks, all_logprobs = picks.tolist(), logprobs.tolist()
        for g, own, padded in zip(ready, owned, paths.nodes.tolist(), strict=True):
            path = [node for node in padded if node >= 0]
            nodes = [own.start + node for node in path]
            taken = g.extend([all_picks[n] for n in nodes], [all_logprobs[n] for n in nodes])
            g.state.cache.length += taken
            if output.features is not None:
                g.features += [output.features[node] for node in nodes[:taken]]
            if g.drafter is not None:
                g.ledger.settle(drafts[g], path, expenses[g])
                g.drafter.observe(Verdict(drafts[g], path, all_picks[own], logits[own], output.hidden[own]))

    def _draft(
        self, generations: Sequence[Generation], required: int
    ) -> tuple[dict[Generation, Draft], dict[Generation, float]]:
        """Each generation's draft, and what that draft costs in plain passes."""
        offers, seconds = [], []
        for g in generations:
            began, tokens, draft = time.perf_counter(), g.tokens, Draft()
            room = min(MAX_NODES, g.state.cache.capacity - len(tokens))
            depth = g.max_tokens - len(g.output) - 1
            if g.drafter is not None and g.ledger.balance > 0 and room > 0 and depth > 0:
                draft = g.drafter.propose(tokens, room)
            offers.append(Offer(draft, g.ledger.trust, room, depth))
            seconds.append(time.perf_counter() - began)
        if not any(g.drafter for g in generations):
            return {g: Draft() for g in generations}, {}

        drafts = choose(offers, self.cost, required)
        extra = sum(map(len, drafts))
        plain, drafted = self.cost(np.array([required, required + extra])).tolist()
        expenses = [
            (spent + (drafted - plain) * len(draft) / max(extra, 1)) / (plain / len(generations))
            for spent, draft in zip(seconds, drafts, strict=True)
        ]
        return dict(zip(generations, drafts, strict=True)), dict(zip(generations, expenses, strict=True))


Row = tuple[State, list[int], Draft]
"""A stream's part in a pass: its state, a chain of real tokens, and a draft that hangs from the last of them."""


def verify(target: Target[Any], rows: Sequence[Row]) -> tuple[TreeBatch, Tensor, Output]:
    """One forward pass, which commits nothing. Returns its layout, its packed tokens and the model's output."""
    batch = _layout(target, rows)
    packed = [token for _, trunk, draft in rows for token in (*trunk, *draft.tokens)]
    tokens = torch.tensor(packed, dtype=torch.int32, device=batch.device)
    return batch, tokens, target.verify([state for state, _, _ in rows], tokens, batch)


def measure_cost(target: Target[Any], state: State) -> PassCost:
    """Time passes of several sizes on a spare state, which also warms the model up."""

    def run(nodes: int) -> None:
        batch, _, output = verify(target, [(state, [0] * nodes, Draft())])
        picks, _ = target.backend.pick_tokens(target.logits(output.hidden), batch, [Sampling()])
        picks.tolist()  # waits for the device

    return PassCost.measure(run)


def _layout(target: Target[Any], rows: Sequence[Row]) -> TreeBatch:
    trees = [
        [*range(-1, len(trunk) - 1), *(p + len(trunk) for p in draft.parents)] for _, trunk, draft in rows
    ]
    caches = [state.cache for state, _, _ in rows]
    if any(cache.length + len(tree) > cache.capacity for cache, tree in zip(caches, trees, strict=True)):
        raise ValueError("a tree would overrun its stream's KV rows")
    return TreeBatch(trees, [c.start for c in caches], [c.length for c in caches], target.backend.device)
