"""Several drafters as one."""

from collections import defaultdict
from collections.abc import Sequence

from foretell.decoding.budget import Calibration
from foretell.decoding.draft import ROOT, Draft, Drafter, Verdict, grow_tree

_Nodes = list[tuple[int, int]]
"""(member, node) wherever the members' trees hold the same path."""


class MergedDrafter:
    """The union of the members' trees, in which a path that several propose is likelier and appears once.

    Each member's probabilities are calibrated apart. A member sees the verdict on the merged tree, not on its
    own. Sampled nodes lose their distributions and count as chosen, which every acceptance rule allows.
    """

    def __init__(self, *members: Drafter) -> None:
        self._members = members
        self._calibrations = [Calibration() for _ in members]
        self._proposals: list[Draft] = []

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        self._proposals = proposals = [member.propose(tokens, limit) for member in self._members]
        scales = [calibration.scale for calibration in self._calibrations]
        children: dict[tuple[int, int], list[int]] = defaultdict(list)
        for member, draft in enumerate(proposals):
            for node, parent in enumerate(draft.parents):
                children[member, parent].append(node)

        def expand(nodes: _Nodes) -> list[tuple[int, float, _Nodes]]:
            misses: dict[int, float] = {}  # by token, the probability that all who propose it are wrong
            below: dict[int, _Nodes] = defaultdict(list)
            for member, parent in nodes:
                draft = proposals[member]
                for node in children.get((member, parent), ()):
                    token, prob = draft.tokens[node], draft.accept_probs[node] * scales[member]
                    misses[token] = misses.get(token, 1.0) * max(1 - prob, 0.0)
                    below[token].append((member, node))
            total = max(len(misses) - sum(misses.values()), 1.0)  # at most one sibling is right
            return [(token, (1 - miss) / total, below[token]) for token, miss in misses.items()]

        return grow_tree([(member, ROOT) for member in range(len(proposals))], expand, limit)

    def observe(self, verdict: Verdict) -> None:
        # The new tokens test a proposal whether or not it was verified, up to the node that holds the last.
        output = [verdict.picks[row] for row in verdict.path]
        for calibration, draft in zip(self._calibrations, self._proposals, strict=False):
            path = draft.match(output)
            calibration.update(draft, [ROOT, *path][: len(output)], len(path))
        self._proposals = []
        for member in self._members:
            member.observe(verdict)
