"""The decode loop. `DecodeLoop.step` is one speculative step for a whole batch."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from foretell.decoding.budget import DraftPlan
from foretell.decoding.draft import Draft, Verdict
from foretell.decoding.generation import Generation, Prefill, Request
from foretell.decoding.rules import Candidates, accept
from foretell.decoding.sizing import PassCost
from foretell.kernels import Sampling, TreeBatch
from foretell.kernels.batch import upload
from foretell.models.target import Output, State, Target

PREFILL_TOKENS = 128
"""By default, about the most prompt tokens in a pass, so that a long prompt does not stall other streams."""
_GPU_PREFILL_TOKENS = 1024

MIN_CHUNK = 16
"""So few prompt tokens add little to a pass, and always fit."""

StreamInput = tuple[State, list[int], Draft]
"""One stream's input to a pass: its state, real tokens that are not cached, and a draft that follows them."""


class DecodeLoop:
    def __init__(self, target: Target[Any], cost: PassCost, prefill_tokens: int | None = None) -> None:
        default = _GPU_PREFILL_TOKENS if target.backend.device.type == "cuda" else PREFILL_TOKENS
        self.target, self.cost, self.prefill_tokens = target, cost, prefill_tokens or default

    def run(self, *requests: Request) -> None:
        """Step until all have finished. A server uses `Engine`, which lets streams join between steps."""
        while running := [request for request in requests if not request.finished]:
            self.step(running)

    def step(self, requests: Sequence[Request]) -> None:
        """One forward pass. It adds at least one token to each generation whose prompt it completes."""
        target, backend = self.target, self.target.backend
        generations, uncached = self._chunk_prompts(requests)

        # Draft a tree of guesses for each generation.
        plan = DraftPlan(generations, self.cost, base_nodes=sum(map(len, uncached.values())))

        # Verify all trees in one pass. Each has the last real token as its root.
        batch, tokens, output = self._forward(uncached, plan.drafts)
        if not generations:
            return
        logits = target.logits(output.hidden)  # [nodes, vocabulary]
        trees = {g: span.node_slice for g, span in zip(generations, batch.spans, strict=True)}
        for g, tree in trees.items():
            if g.logit_rule is not None:
                g.logit_rule(logits[tree], g.output, plan.drafts[g])

        # Accept a path through each tree.
        samplings, lengths = [g.sampling for g in generations], [len(g.output) for g in generations]
        candidates = Candidates(logits, tokens, batch, list(plan.drafts.values()), samplings, lengths)
        accepted = accept(backend, [g.rule for g in generations], candidates)

        # Commit the path's KV rows and tokens. Rejected rows stay where they are, past the cache's length.
        if batch.has_branches:
            backend.compact(target.pool.tensor, batch, accepted.paths)
        paths, picks, logprobs = accepted.read()  # the step's one wait for the device
        for (g, tree), padded in zip(trees.items(), paths, strict=True):
            path = [row for row in padded if row >= 0]
            nodes = [tree.start + row for row in path]
            if g.num_top_logprobs:
                g.record_top_logprobs(logits[nodes])
            appended = g.extend([picks[node] for node in nodes], [logprobs[node] for node in nodes])
            g.state.cache.length += appended
            if output.features is not None:
                g.features += output.features.index_select(0, upload(nodes[:appended], batch.device)).unbind()
            if g.drafter is not None:
                hidden, features, _ = output.select(tree)
                plan.observe(g, Verdict(plan.drafts[g], path, picks[tree], logits[tree], hidden, features))
            g.append_forced_ending()

    def _chunk_prompts(
        self, requests: Sequence[Request]
    ) -> tuple[list[Generation], dict[Request, list[int]]]:
        """The generations that decode in this pass, and every request's uncached tokens that fit into it.

        This is chunked prefill: prompts share `prefill_tokens` in their order, and the rest of one waits.
        """
        generations, uncached, budget = [], {}, self.prefill_tokens
        for request in requests:
            start = request.state.cache.length
            uncached[request] = chunk = request.tokens[start : start + max(budget, MIN_CHUNK)]
            if len(chunk) > MIN_CHUNK:
                budget -= len(chunk)
            if isinstance(request, Generation) and len(chunk) == request.num_uncached:
                generations.append(request)
        return sorted(generations, key=lambda g: type(g.rule).__name__), uncached  # like rules share launches

    def _forward(
        self, uncached: dict[Request, list[int]], drafts: dict[Generation, Draft]
    ) -> tuple[TreeBatch, Tensor, Output]:
        """Run the pass and commit its prompt tokens. Returns what `verify` does, for the trees alone."""
        inputs: dict[Request, StreamInput] = {g: (g.state, uncached[g], draft) for g, draft in drafts.items()}
        inputs |= {r: (r.state, chunk, Draft()) for r, chunk in uncached.items() if r not in inputs}
        batch, tokens, output = verify(self.target, list(inputs.values()))

        tree_nodes: list[int] = []
        for request, span in zip(inputs, batch.spans, strict=True):
            num_roots = 1 if request in drafts else 0  # a tree's root is committed later, with its path
            prompt_tokens = len(uncached[request]) - num_roots
            request.state.cache.length += prompt_tokens
            tree_nodes += range(span.node_start + prompt_tokens, span.node_slice.stop)
            if isinstance(request, Prefill):
                request.record(output.select(span.node_slice))
            elif span.prefix_len == 0:
                request.finished = request.stop_policy.stop_at_prompt(output.hidden[span.node_start])
        if not drafts or len(tree_nodes) == batch.num_nodes:
            return batch, tokens, output
        trees = [(g.state, uncached[g][-1:], draft) for g, draft in drafts.items()]
        rows = upload(tree_nodes, batch.device)
        return _tree_batch(self.target, trees), tokens[rows], output.select(rows)


def verify(target: Target[Any], inputs: Sequence[StreamInput]) -> tuple[TreeBatch, Tensor, Output]:
    """One forward pass, which commits nothing. Returns its layout, its packed tokens and the output."""
    batch = _tree_batch(target, inputs)
    packed = [token for _, uncached, draft in inputs for token in (*uncached, *draft.tokens)]
    tokens = upload(packed, batch.device)  # [nodes]
    return batch, tokens, target.forward([state for state, _, _ in inputs], tokens, batch)


def _tree_batch(target: Target[Any], inputs: Sequence[StreamInput]) -> TreeBatch:
    """Each stream's uncached tokens become a chain, with its draft below the last of them."""
    trees = [
        [*range(-1, len(uncached) - 1), *(parent + len(uncached) for parent in draft.parents)]
        for _, uncached, draft in inputs
    ]
    caches = [state.cache for state, _, _ in inputs]
    if any(cache.length + len(tree) > cache.capacity for cache, tree in zip(caches, trees, strict=True)):
        raise ValueError("a tree would overrun its stream's KV rows")
    return TreeBatch(trees, [c.start for c in caches], [c.length for c in caches], target.backend.device)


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
    return cost.growing_to(PassCost.measure(run), context)
