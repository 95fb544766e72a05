"""Jacobi iteration as a drafter.

A pass over a block of guesses predicts every position from the guesses before it, and those predictions are
the next guesses. Unlike in the paper, the block slides on as its start is confirmed, and a pass updates only
as much of it as is worth verifying.
"""

from collections.abc import Sequence
from enum import IntEnum, auto

from foretell.decoding.draft import Draft, Verdict


class _Guess(IntEnum):
    """Where a guess came from. Each kind has its own running acceptance rate."""

    GIVEN = auto()
    FILLER = auto()
    """A copy of the token before, where there is no guess yet."""
    CHANGED = auto()
    SETTLED = auto()
    """The last pass predicted the token that was there already."""


_PRIORS = {_Guess.GIVEN: 0.7, _Guess.FILLER: 0.05, _Guess.CHANGED: 0.1, _Guess.SETTLED: 0.35}
_PRIOR_WEIGHT = 4.0


class JacobiDrafter:
    def __init__(self, start: Sequence[int] = (), prompt_length: int = 0, block: int = 16) -> None:
        """`start` is the first guess at what follows the prompt, such as a robot's previous actions."""
        self._block = block
        self._guesses = {prompt_length + i: (token, _Guess.GIVEN) for i, token in enumerate(start)}
        """By position in the sequence."""
        self._hits = {kind: prob * _PRIOR_WEIGHT for kind, prob in _PRIORS.items()}
        self._trials = dict.fromkeys(_PRIORS, _PRIOR_WEIGHT)
        self._chain: list[tuple[int, _Guess]] = []
        """The proposal that awaits its verdict."""
        self._position = 0

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        token, probs = tokens[-1], {kind: hits / self._trials[kind] for kind, hits in self._hits.items()}
        self._position, self._chain = len(tokens), []
        for position in range(len(tokens), len(tokens) + min(self._block, limit)):
            token, kind = self._guesses.get(position, (token, _Guess.FILLER))
            self._chain.append((token, kind))
        return Draft.chain([token for token, _ in self._chain], [probs[kind] for _, kind in self._chain])

    def guesses(self, positions: range) -> list[int]:
        """The present iterate, which is not verified."""
        return [self._guesses[position][0] for position in positions]

    def observe(self, verdict: Verdict) -> None:
        chain, self._chain = self._chain, []
        for (token, kind), row in zip(chain, verdict.path, strict=False):
            self._trials[kind] += 1
            if token != verdict.picks[row]:
                break
            self._hits[kind] += 1
        # The verified tree may hold other drafters' nodes too.
        nodes = verdict.draft.match(token for token, _ in chain)
        for position, node in enumerate(nodes, self._position + 1):
            pick, (before, _) = verdict.picks[node + 1], self._guesses.get(position, (None, None))
            self._guesses[position] = (pick, _Guess.SETTLED if pick == before else _Guess.CHANGED)
