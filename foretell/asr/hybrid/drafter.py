"""Drafting from the fast decoder's lattice.

The draft is a tree of the lattice's likeliest continuations. When Whisper writes something else, the drafter
estimates which slot the text has reached, by a forward pass as in an HMM, and rejoins the lattice there.
"""

from collections.abc import Iterator, Sequence

from foretell.asr.hybrid.decoder import Slot, TokenRole, TokenRoles
from foretell.decoding.draft import Draft, Verdict, grow_tree

_MAX_NODES = 12  # a larger tree costs more time in Python than it saves
_LISTED_PROB = 0.97  # that Whisper's token is among its slot's candidates
_UNLISTED_PROB = 0.005  # that it is any one other token
_INSERTION_PROB = 0.5  # that Whisper writes a token for which there is no slot
_DELETION_PROB = 0.02  # the least probability that Whisper skips a slot
_MAX_POSITIONS = 3  # that are tracked at once
_MIN_PROB = 0.05


_Position = tuple[int, TokenRole]
"""The slot of the next spoken token, and the role of the last token."""

_Positions = tuple[tuple[_Position, float], ...]
"""Where in the lattice a text may have reached, with probabilities."""

_Children = list[tuple[int, float, _Positions]]


class LatticeDrafter:
    def __init__(self, lattice: Sequence[Slot], roles: TokenRoles, prompt_length: int) -> None:
        self._lattice, self._roles, self._seen = lattice, roles, prompt_length
        self._posterior = {0: 1.0}
        """For each slot, the probability that it comes next."""
        self._last_role = TokenRole.STOP
        self._expanded: dict[_Positions, _Children] = {}
        """Siblings mostly lead to the same position, and the next draft passes through it again."""

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        for token in tokens[self._seen :]:
            self._update_posterior(token)
        self._seen = len(tokens)
        root = tuple(((slot, self._last_role), p) for slot, p in self._posterior.items() if p > _MIN_PROB)
        return grow_tree(root, self._children, min(limit, _MAX_NODES))

    def observe(self, verdict: Verdict) -> None:
        """This drafter needs only the output, which `propose` is given."""

    def _update_posterior(self, token: int) -> None:
        self._last_role = self._roles.role(token)
        if self._last_role is not TokenRole.SPOKEN:
            return
        forms, posterior = (token, self._roles.recased(token, False)), dict[int, float]()
        for slot, prob in self._posterior.items():
            posterior[slot] = posterior.get(slot, 0.0) + prob * _INSERTION_PROB * _UNLISTED_PROB
            for ahead in range(slot, min(slot + _MAX_POSITIONS, len(self._lattice))):
                presence, candidates = self._lattice[ahead][:2]
                likelihood = _UNLISTED_PROB + sum(p for candidate, p in candidates if candidate in forms)
                posterior[ahead + 1] = posterior.get(ahead + 1, 0.0) + prob * presence * likelihood
                prob *= max(1 - presence, _DELETION_PROB)
        best = sorted(posterior, key=posterior.__getitem__, reverse=True)[:_MAX_POSITIONS]
        total = sum(posterior[slot] for slot in best)
        self._posterior = {slot: posterior[slot] / total for slot in best}

    def _children(self, positions: _Positions) -> _Children:
        """A node's children. A token that can follow several positions is one child that tracks them all."""
        if positions in self._expanded:
            return self._expanded[positions]
        reached: dict[int, dict[_Position, float]] = {}
        for position, prob in positions:
            for token, token_prob, after in self._successors(position):
                probs = reached.setdefault(token, {})
                probs[after] = probs.get(after, 0.0) + prob * token_prob
        children = self._expanded[positions] = []
        for token, probs in reached.items():
            if len(probs) == 1:  # the usual case, which this spares two comprehensions
                [(after, total)] = probs.items()
                children.append((token, total, ((after, 1.0),)))
            elif total := sum(probs.values()):
                children.append((token, total, tuple((after, p / total) for after, p in probs.items())))
        return children

    def _successors(self, position: _Position) -> Iterator[tuple[int, float, _Position]]:
        """Each possible next token. The end token is never drafted, since a pass gives one token for free."""
        (slot, last_role), roles, remaining = position, self._roles, 1.0
        if slot:
            previous = self._lattice[slot - 1]
            for candidates in (previous.joined, previous.marks)[last_role:]:
                for token, prob in candidates:
                    yield token, remaining * prob, (slot, roles.role(token))
                remaining *= 1 - sum(prob for _, prob in candidates)
        for ahead in range(slot, len(self._lattice)):
            if remaining < _MIN_PROB:
                return
            presence, candidates = self._lattice[ahead][:2]
            for token, prob in candidates:
                cased = roles.recased(token, True) if last_role is TokenRole.STOP else token
                yield cased, remaining * presence * prob * _LISTED_PROB, (ahead + 1, TokenRole.SPOKEN)
            remaining *= 1 - presence
