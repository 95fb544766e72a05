"""Drafting from the fast decoder's lattice.

The draft is a tree of the lattice's likeliest continuations. When Whisper writes something else, the drafter
estimates which slot the text has reached, by a forward pass as in an HMM, and rejoins the lattice there.

A pass also shows what Whisper would write after each rejected node. Since Whisper follows the audio, that is
mostly right even after a wrong word, so those tokens revise the lattice for the next draft.
"""

from collections.abc import Iterator, Sequence

from foretell.asr.hybrid.decoder import Slot, TokenRole, TokenRoles
from foretell.decoding.draft import ROOT, Draft, Verdict, grow_tree

_MAX_NODES = 12  # a larger tree costs more time in Python than it saves
_LISTED_PROB = 0.97  # that Whisper's token is among its slot's candidates
# These were fitted to training speech whose speed was changed, so that the fast decoder had not heard it.
_UNLISTED_PROB = 0.01  # that it is any one other token, if the slot's best candidate is wrong
_MIN_DOUBT = 0.07  # the least probability that it is wrong
_ALIKE_PROB = 0.2  # that Whisper writes a token that only starts or ends like a candidate
_INSERTION_PROB = 0.001  # that Whisper writes any one word for which there is no slot
_PIECE_PROB = 0.005  # likewise for a later piece of a word
_DELETION_PROB = 0.05  # the least probability that Whisper skips a slot
_ECHO_PROB = 0.75  # that a slot which repeats the end of a token, as "iting" after " visiting", is false
_REVISION_PROB = 0.6  # that Whisper writes again what it would have written after a rejected node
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
        self._revisions: dict[_Position, tuple[int, float]] = {}
        """Whisper's own token at a position, with the probability that it will write that there."""
        self._root: _Positions = ()

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        for token in tokens[self._seen :]:
            self._update_posterior(token)
        self._seen = len(tokens)
        likely = (((slot, self._last_role), p) for slot, p in self._posterior.items() if p > _MIN_PROB)
        self._root = tuple(likely)
        return grow_tree(self._root, self._children, min(limit, _MAX_NODES))

    def observe(self, verdict: Verdict) -> None:
        """Revise the lattice with Whisper's token after each rejected node."""
        draft, reached = verdict.draft, {ROOT: self._root}
        revisions: dict[_Position, tuple[int, float]] = {}
        for node, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True)):
            children = self._children(reached[parent])
            reached[node] = next((after for child, _, after in children if child == token), ())
            if node + 1 not in verdict.path:
                for position, share in reached[node]:
                    if position not in revisions or _REVISION_PROB * share > revisions[position][1]:
                        revisions[position] = verdict.picks[node + 1], _REVISION_PROB * share
        if revisions:
            self._revisions |= revisions
            self._expanded.clear()

    def _update_posterior(self, token: int) -> None:
        self._last_role = self._roles.role(token)
        if self._last_role is not TokenRole.SPOKEN:
            return
        posterior = dict[int, float]()
        for slot, prob in self._posterior.items():
            for after, likelihood in self._align(token, slot):
                posterior[after] = posterior.get(after, 0.0) + prob * likelihood
        best = sorted(posterior, key=posterior.__getitem__, reverse=True)[:_MAX_POSITIONS]
        total = sum(posterior[slot] for slot in best)
        self._posterior = {slot: posterior[slot] / total for slot in best if posterior[slot] > total / 1000}

    def _align(self, token: int, slot: int) -> Iterator[tuple[int, float]]:
        """The slots that may come next if a spoken token is written at `slot`, each with its likelihood."""
        letters, lattice, reach = self._roles.letters, self._lattice, 1.0
        written = letters(token)
        yield slot, _INSERTION_PROB if written.startswith(" ") else _PIECE_PROB
        for ahead in range(slot, min(slot + _MAX_POSITIONS, len(lattice))):
            presence, candidates = lattice[ahead][:2]
            likelihood = _UNLISTED_PROB * (1 + _MIN_DOUBT - (candidates[0][1] if candidates else 0))
            for candidate, prob in candidates:
                guess = letters(candidate)
                if guess == written:
                    likelihood += prob
                elif guess[:3] == written[:3] or guess[-3:] == written[-3:]:
                    likelihood += prob * _ALIKE_PROB
            likelihood *= reach * presence
            following = lattice[ahead + 1].spoken if ahead + 1 < len(lattice) else None
            if following and written.endswith(letters(following[0][0]).strip()):
                yield ahead + 2, likelihood * _ECHO_PROB
                likelihood *= 1 - _ECHO_PROB
            yield ahead + 1, likelihood
            reach *= max(1 - presence, _DELETION_PROB)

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
        if position in self._revisions:
            token, prob = self._revisions[position]
            role, remaining = roles.role(token), 1 - prob
            if token != roles.eot:
                slots = [*self._align(token, slot)] if role is TokenRole.SPOKEN else [(slot, 1.0)]
                total = sum(likelihood for _, likelihood in slots)
                for after, likelihood in slots:
                    if likelihood > _MIN_PROB * total:
                        yield token, prob * likelihood / total, (after, role)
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
