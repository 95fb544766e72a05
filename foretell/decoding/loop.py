"""The decode loop. `DecodeLoop.step` is one turn of it, for every stream at once."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from foretell.decoding.draft import Draft, Drafter, Verdict
from foretell.decoding.generation import Generation
from foretell.decoding.rules import Candidates, accept
from foretell.decoding.sizing import MAX_NODES, Ledger, Offer, PassCost, choose
from foretell.kernels import Sampling, TreeBatch
from foretell.models.target import Output, State, Target

PREFILL_TOKENS = 128
"""About the most prompt tokens in one pass, so that a long prompt does not stall the other streams."""


class _Bill(NamedTuple):
    seconds: float
    """Spent on a draft: proposing it, and verifying its nodes."""
    share: float
    """The stream's seconds of a plain pass, which is the ledger's unit."""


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
        target, backend = self.target, self.target.backend
        generations = sorted(generations, key=lambda g: type(g.rule).__name__)  # like rules share launches
        trunks, ready = _trunks(generations)

        # Draft.
        drafts, bills = self._draft(ready, sum(map(len, trunks.values())))

        # Verify.
        rows = [(g.state, trunks[g], drafts.get(g, Draft())) for g in generations]
        batch, tokens, output = verify(target, rows)
        for g, span in zip(generations, batch.spans, strict=True):
            if g.vet is not None and span.prefix_len == 0:
                g.finished = not g.vet(output.hidden[span.node_start])
            g.state.cache.length += len(trunks[g]) - (g in drafts)  # a draft's root waits for its path
        if not ready:
            return
        if batch.num_nodes > sum(len(draft) + 1 for draft in drafts.values()):
            tokens, output = _drop_prompts(tokens, output, batch, [drafts.get(g) for g in generations])
            batch = _layout(target, [(g.state, trunks[g][-1:], drafts[g]) for g in ready])
        logits = target.logits(output.hidden)
        owned = [span.node_slice for span in batch.spans]
        for g, own in zip(ready, owned, strict=True):
            if g.logit_rule is not None:
                g.logit_rule(logits[own], g.output, drafts[g])

        # Accept.
        samplings, written = [g.sampling for g in ready], [len(g.output) for g in ready]
        candidates = Candidates(logits, tokens, batch, [drafts[g] for g in ready], samplings, written)
        accepted = accept(backend, [g.rule for g in ready], candidates)

        # Commit. Rejected rows stay where they are, past the cache's length.
        if batch.has_branches:
            backend.compact(target.pool.tensor, batch, accepted.paths)
        picks, logprobs = accepted.picks.tolist(), accepted.logprobs.tolist()
        for g, own, padded in zip(ready, owned, accepted.paths.nodes.tolist(), strict=True):
            path = [node for node in padded if node >= 0]
            nodes = [own.start + node for node in path]
            taken = g.extend([picks[node] for node in nodes], [logprobs[node] for node in nodes])
            g.state.cache.length += taken
            if output.features is not None:
                g.features += output.features[nodes[:taken]].unbind()  # a copy, not the whole pass's
            if g.drafter is not None:
                features = None if output.features is None else output.features[own]
                verdict = Verdict(drafts[g], path, picks[own], logits[own], output.hidden[own], features)
                _report(verdict, g.drafter, g.ledger, bills.get(g))

    def _draft(
        self, generations: Sequence[Generation], required: int
    ) -> tuple[dict[Generation, Draft], dict[Generation, _Bill]]:
        """Each generation's draft and its cost. `required` counts the nodes that the pass carries anyway."""
        if not any(g.drafter and g.rule.draft_size is None for g in generations):  # nothing to size or bill
            return {g: _fixed(g, _offer(g)) if g.drafter else Draft() for g in generations}, {}
        cost = self.cost.after(sum(g.state.cache.length for g in generations) / len(generations))
        offers, seconds = {}, {}
        for g in generations:
            began = time.perf_counter()
            offers[g] = _offer(g)
            seconds[g] = time.perf_counter() - began

        drafts = {g: _fixed(g, offer) for g, offer in offers.items() if g.rule.draft_size is not None}
        if sized := {g: offer for g, offer in offers.items() if g not in drafts}:
            carried = required + sum(map(len, drafts.values()))
            drafts.update(zip(sized, choose(list(sized.values()), cost, carried), strict=True))

        extra = sum(map(len, drafts.values()))
        plain, drafted = cost(np.array([required, required + extra])).tolist()
        per_node, share = (drafted - plain) / max(extra, 1), plain / len(generations)
        return drafts, {g: _Bill(seconds[g] + per_node * len(drafts[g]), share) for g in generations}


def _trunks(generations: Sequence[Generation]) -> tuple[dict[Generation, list[int]], list[Generation]]:
    """Each generation's trunk, and the generations whose trunk reaches their newest token.

    A trunk is real tokens that are not cached yet: the newest one, or a piece of the prompt.
    """
    unseen = {g: g.tokens[g.state.cache.length :] for g in generations}
    share = max(PREFILL_TOKENS // max(sum(len(tokens) > 1 for tokens in unseen.values()), 1), 16)
    ready = [g for g in generations if len(unseen[g]) <= share]
    return {g: tokens[:share] for g, tokens in unseen.items()}, ready


def _offer(g: Generation) -> Offer:
    """Ask the drafter, unless there is no room or its account is empty. A fixed draft never pauses."""
    tokens, draft = g.tokens, Draft()
    room = min(g.rule.draft_size or MAX_NODES, g.state.cache.capacity - len(tokens))
    depth = g.max_tokens - len(g.output) - 1
    funded = g.rule.draft_size is not None or g.ledger.balance > 0
    if g.drafter is not None and funded and room > 0 and depth > 0:
        draft = g.drafter.propose(tokens, room)
    return Offer(draft, g.ledger.trust, room, depth)


def _fixed(g: Generation, offer: Offer) -> Draft:
    return g.rule.trim(offer.draft, offer.max_nodes, offer.max_depth)


def _drop_prompts(
    tokens: Tensor, output: Output, batch: TreeBatch, drafts: Sequence[Draft | None]
) -> tuple[Tensor, Output]:
    """Keep the nodes that need logits: each draft and its root. A stream still in its prompt has None."""
    keep = [
        node
        for (first, nodes, _, _), draft in zip(batch.spans, drafts, strict=True)
        if draft is not None
        for node in range(first + nodes - len(draft) - 1, first + nodes)
    ]
    return tokens[keep], Output(
        output.hidden[keep], None if output.features is None else output.features[keep]
    )


def _report(verdict: Verdict, drafter: Drafter, ledger: Ledger, bill: _Bill | None) -> None:
    """Show the drafter the pass, and bill it for that too."""
    began = time.perf_counter()
    drafter.observe(verdict)
    if bill is not None:
        ledger.settle(verdict.draft, verdict.path, (bill.seconds + time.perf_counter() - began) / bill.share)


Row = tuple[State, list[int], Draft]
"""A stream's part in a pass: its state, a chain of real tokens, and a draft that follows the last."""


def verify(target: Target[Any], rows: Sequence[Row]) -> tuple[TreeBatch, Tensor, Output]:
    """One forward pass, which commits nothing. Returns its layout, its packed tokens and the output."""
    batch = _layout(target, rows)
    packed = [token for _, trunk, draft in rows for token in (*trunk, *draft.tokens)]
    tokens = torch.tensor(packed, dtype=torch.int32, device=batch.device)
    return batch, tokens, target.verify([state for state, _, _ in rows], tokens, batch)


def measure_cost(target: Target[Any], state: State, context: int = 0) -> PassCost:
    """Time passes of several sizes on a spare state, which also warms the model up.

    With a `context`, they are timed again after that many rows, and the cost follows the streams' lengths.
    """

    def run(nodes: int) -> None:
        batch, _, output = verify(target, [(state, [0] * nodes, Draft())])
        picks, _ = target.backend.pick_tokens(target.logits(output.hidden), batch, [Sampling()])
        picks.tolist()  # waits for the device

    cost = PassCost.measure(run)
    if not context:
        return cost
    target.pool.tensor.narrow(3, state.cache.start, context).zero_()
    state.cache.length = context
    return cost.growing(PassCost.measure(run), context)


def _layout(target: Target[Any], rows: Sequence[Row]) -> TreeBatch:
    trees = [
        [*range(-1, len(trunk) - 1), *(p + len(trunk) for p in draft.parents)] for _, trunk, draft in rows
    ]
    caches = [state.cache for state, _, _ in rows]
    if any(cache.length + len(tree) > cache.capacity for cache, tree in zip(caches, trees, strict=True)):
        raise ValueError("a tree would overrun its stream's KV rows")
    return TreeBatch(trees, [c.start for c in caches], [c.length for c in caches], target.backend.device)
