"""Drafting from an earlier attempt at the same output, such as the last partial transcript."""

from collections.abc import Sequence

from foretell.decoding.draft import ROOT, Draft, Drafter

_SEARCH_STEP, _MAX_SEARCH = 3, 12  # tokens of the hypothesis in which to look for an unexpected token
_ON_TRACK, _REJOINED = 0.93, 0.8  # acceptance probabilities
# After an unexpected token: (how many expected tokens it stood in for, the probability of that).
_DETOURS = ((1, 0.35), (0, 0.3), (2, 0.1))


class HypothesisDrafter(Drafter):
    """Follows the hypothesis, and rejoins it after the target has patched a mistake."""

    def __init__(self, hypothesis: Sequence[int], prompt_length: int) -> None:
        self._hypothesis = hypothesis
        self._seen = prompt_length
        self._cursor = 0
        """The index in the hypothesis of the next expected token."""
        self._lost = 0
        """Output tokens since the last one that was found in the hypothesis."""

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        for index in range(self._seen, len(tokens)):
            self._follow(tokens[index])
        self._seen = len(tokens)

        draft = Draft()
        starts = [(skip, prob / self._lost) for skip, prob in _DETOURS] if self._lost else [(0, _ON_TRACK)]
        for skip, first_prob in starts:
            parent, start = ROOT, self._cursor + skip
            for depth, token in enumerate(self._hypothesis[start : start + limit // len(starts)]):
                prob = first_prob if depth == 0 else _REJOINED if depth == 1 and self._lost else _ON_TRACK
                parent = draft.add(token, parent, prob)
        return draft

    def _follow(self, token: int) -> None:
        # Look further the longer the track has been lost: one common word far ahead is no evidence.
        reach = min(_SEARCH_STEP * (self._lost + 1), _MAX_SEARCH)
        nearby = list(self._hypothesis[self._cursor : self._cursor + reach])
        if token in nearby:
            self._cursor += nearby.index(token) + 1
            self._lost = 0
        else:
            self._lost += 1
