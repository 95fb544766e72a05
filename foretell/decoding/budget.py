"""What drafting may cost. Each generation has a budget, and a `DraftPlan` spends them for one pass."""

import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from foretell.decoding.draft import Draft, Verdict
from foretell.decoding.sizing import MAX_NODES, PassCost, Proposal, size_drafts

if TYPE_CHECKING:
    from foretell.decoding.generation import Generation


class Calibration:
    """Compares a drafter's recently accepted tokens with the acceptance probabilities that it gave."""

    _PRIOR, _DECAY, _IDLE_DECAY = 3.0, 0.9, 0.98

    def __init__(self) -> None:
        self._expected = self._accepted = 0.0

    @property
    def scale(self) -> float:
        """The factor that would have made those probabilities right."""
        return (self._accepted + self._PRIOR) / (self._expected + self._PRIOR)

    def update(self, draft: Draft, parents: Collection[int], accepted: int) -> None:
        """The children of `parents` were compared with the target's tokens, and `accepted` were right."""
        tested = {node for node, parent in enumerate(draft.parents) if parent in parents}
        # Old misses decay without a draft too, or a drafter that was cut to nothing would never return.
        decay = self._DECAY if draft else self._IDLE_DECAY
        self._expected = self._expected * decay + sum(draft.accept_probs[n] for n in tested - draft.forced)
        self._accepted = self._accepted * decay + accepted - len(tested & draft.forced)


class DraftBudget:
    """The time that one generation's drafter may still lose.

    One unit is the time of a pass with no drafts, divided by the batch size. Each accepted token adds 1, and
    drafting time and extra nodes are subtracted. An empty budget pauses drafting until a small refill makes
    it positive, which bounds a useless drafter's cost and retries it.
    """

    _REFILL, _MAX_BALANCE = 0.01, 8.0

    def __init__(self, balance: float = 1.25) -> None:
        """Start a drafter that is known to pay with more, so that early misses do not pause it."""
        self.balance = balance
        self.calibration = Calibration()

    def charge(self, draft: Draft, path: Sequence[int], cost: float) -> None:
        """Record a pass. `path` counts rows as a `Verdict` does."""
        accepted = len(path) - 1
        self.balance = min(self.balance + self._REFILL + accepted - cost, self._MAX_BALANCE)
        self.calibration.update(draft, {row - 1 for row in path}, accepted)


class DraftPlan:
    """The drafts of one pass, cut to the size that is expected to pay, and what each of them costs."""

    def __init__(self, generations: Sequence["Generation"], cost: PassCost, base_nodes: int) -> None:
        """Ask every drafter. `base_nodes` counts the tokens that the pass would carry without drafts."""
        self.drafts = {g: Draft() for g in generations}
        self._seconds: dict[Generation, float] = {}
        """The cost of each draft that is charged to a budget: proposing it, and verifying its nodes."""
        proposals: dict[Generation, Proposal] = {}
        for g in generations:
            if g.drafter is None:
                continue
            began, proposal = time.perf_counter(), _propose(g)
            if g.rule.draft_size is None:
                proposals[g], self._seconds[g] = proposal, time.perf_counter() - began
            else:  # a fixed size has no budget, so that a seed repeats its output
                self.drafts[g] = g.rule.trim(proposal.draft, proposal.max_nodes, proposal.max_depth)
        if not proposals:
            return

        cost = cost.after(sum(g.state.cache.length for g in generations) / len(generations))
        sized = size_drafts(list(proposals.values()), cost, base_nodes + self._num_nodes())
        self.drafts.update(zip(proposals, sized, strict=True))

        plain, nodes = cost.at(base_nodes), self._num_nodes()
        for g in proposals:
            self._seconds[g] += (cost.at(base_nodes + nodes) - plain) / max(nodes, 1) * len(self.drafts[g])
        self._budget_unit = plain / len(generations)

    def _num_nodes(self) -> int:
        return sum(map(len, self.drafts.values()))

    def observe(self, generation: "Generation", verdict: Verdict) -> None:
        """Show the verdict to the generation's drafter, and charge its budget for that and for the draft."""
        assert generation.drafter is not None
        began = time.perf_counter()
        generation.drafter.observe(verdict)
        if generation in self._seconds:
            seconds = self._seconds[generation] + time.perf_counter() - began
            generation.draft_budget.charge(verdict.draft, verdict.path, seconds / self._budget_unit)


def _propose(g: "Generation") -> Proposal:
    """Ask the drafter, unless there is no room for a draft or its budget is empty."""
    tokens, draft = g.tokens, Draft()
    max_nodes = min(g.rule.draft_size or MAX_NODES, g.state.cache.capacity - len(tokens))
    max_depth = g.max_tokens - len(g.output) - 1
    if g.drafter is not None and g.draft_budget.balance > 0 and max_nodes > 0 and max_depth > 0:
        draft = g.drafter.propose(tokens, max_nodes)
    return Proposal(draft, g.draft_budget.calibration.scale, max_nodes, max_depth)
