"""Several drafters as one."""

from collections import defaultdict
from collections.abc import Sequence

from foretell.decoding.draft import ROOT, Draft, Drafter, Verdict
from foretell.decoding.drafters.growth import follow, grow
from foretell.decoding.sizing import Record

_Places = list[tuple[int, int]]
"""(member, node) wherever the members' trees spell one path."""


class MergedDrafter:
    """The union of the members' trees, in which a path that several propose is likelier and appears once.

    Each member's odds are scaled by its own record. A member sees the verdict on the merged tree, not on its
    own. Sampled nodes lose their distributions and count as chosen, which every acceptance rule allows.
    """

    def __init__(self, *members: Drafter) -> None:
        self._members = members
        self._records = [Record() for _ in members]
        self._proposals: list[Draft] = []

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        self._proposals = proposals = [member.propose(tokens, limit) for member in self._members]
        trusts = [record.trust for record in self._records]
        children: dict[tuple[int, int], list[int]] = defaultdict(list)
        for member, draft in enumerate(proposals):
            for node, parent in enumerate(draft.parents):
                children[member, parent].append(node)

        def expand(places: _Places) -> list[tuple[int, float, _Places]]:
            misses: dict[int, float] = {}
            below: dict[int, _Places] = defaultdict(list)
            for member, parent in places:
                draft = proposals[member]
                for node in children.get((member, parent), ()):
                    token = draft.tokens[node]
                    misses[token] = misses.get(token, 1.0) * max(1 - draft.odds[node] * trusts[member], 0.0)
                    below[token].append((member, node))
            total = max(len(misses) - sum(misses.values()), 1.0)  # at most one sibling is right
            return [(token, (1 - miss) / total, below[token]) for token, miss in misses.items()]

        return grow([(member, ROOT) for member in range(len(proposals))], expand, limit)

    def observe(self, verdict: Verdict) -> None:
        # The new tokens test a proposal whether or not it was verified, up to the node that spells them all.
        output = [verdict.picks[row] for row in verdict.path]
        for record, draft in zip(self._records, self._proposals, strict=False):
            path = follow(draft, output)
            record.score(draft, [ROOT, *path][: len(output)], len(path))
        self._proposals = []
        for member in self._members:
            member.observe(verdict)
