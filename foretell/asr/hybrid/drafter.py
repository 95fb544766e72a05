"""Drafting from the fast decoder's lattice.

Whisper verifies a tree of the likeliest ways on. Where it writes something else, the drafter works out which
slot of the lattice the text has reached, and rejoins there.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from foretell.asr.hybrid.decoder import Slot
from foretell.asr.hybrid.spelling import Role, Spelling
from foretell.decoding.draft import Draft, Verdict, grow_tree

_MOST_NODES = 12  # a larger tree costs more Python than it gains
_LISTED = 0.97  # the chance that a token is among its slot's guesses
_UNLISTED = 0.005  # and that it is any one other
_MISSED_ONSET, _MISSED_TOKEN = 0.5, 0.02
_PLACES = 3  # that the text may have reached
_NEGLIGIBLE = 0.05


class _Place(NamedTuple):
    slot: int
    """The next spoken token's."""
    last: Role


class LatticeDrafter:
    def __init__(self, slots: Sequence[Slot], spelling: Spelling, prompt_length: int) -> None:
        self._slots, self._spelling, self._seen = slots, spelling, prompt_length
        self._belief = {0: 1.0}
        """The probability of each slot's being the next."""
        self._last = Role.STOP

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        for token in tokens[self._seen :]:
            self._follow(token)
        self._seen = len(tokens)
        places = [(_Place(slot, self._last), p) for slot, p in self._belief.items() if p > _NEGLIGIBLE]
        return grow_tree(places, self._expand, min(limit, _MOST_NODES))

    def observe(self, verdict: Verdict) -> None:
        """The output itself says all that this drafter needs."""

    def _follow(self, token: int) -> None:
        self._last = self._spelling.role(token)
        if self._last is not Role.SPOKEN:
            return
        spellings, belief = (token, self._spelling.recased(token, False)), dict[int, float]()
        for slot, chance in self._belief.items():
            belief[slot] = belief.get(slot, 0.0) + chance * _MISSED_ONSET * _UNLISTED
            for ahead in range(slot, min(slot + _PLACES, len(self._slots))):
                real, guesses = self._slots[ahead][:2]
                fit = _UNLISTED + sum(p for guess, p in guesses if guess in spellings)
                belief[ahead + 1] = belief.get(ahead + 1, 0.0) + chance * real * fit
                chance *= max(1 - real, _MISSED_TOKEN)
        best = sorted(belief, key=belief.__getitem__, reverse=True)[:_PLACES]
        total = sum(belief[slot] for slot in best)
        self._belief = {slot: belief[slot] / total for slot in best}

    def _expand(
        self, places: list[tuple[_Place, float]]
    ) -> list[tuple[int, float, list[tuple[_Place, float]]]]:
        """A token that several places could write next appears once, and leads on from each of them."""
        leads: dict[int, list[tuple[_Place, float]]] = {}
        for place, chance in places:
            for token, odds, after in self._successors(place):
                leads.setdefault(token, []).append((after, chance * odds))
        totals = {token: sum(chance for _, chance in after) for token, after in leads.items()}
        return [
            (t, total, [(p, chance / total) for p, chance in leads[t]])
            for t, total in totals.items()
            if total
        ]

    def _successors(self, place: _Place) -> Iterator[tuple[int, float, _Place]]:
        """The end token is never drafted: it is the pick that comes free after the last node."""
        (slot, last), spelling, left = place, self._spelling, 1.0
        if slot:
            for guesses in (self._slots[slot - 1].joined, self._slots[slot - 1].marks)[last:]:
                for token, chance in guesses:
                    yield token, left * chance, _Place(slot, spelling.role(token))
                left *= 1 - sum(chance for _, chance in guesses)
        for ahead in range(slot, len(self._slots)):
            if left < _NEGLIGIBLE:
                return
            real, guesses = self._slots[ahead][:2]
            for token, chance in guesses:
                cased = spelling.recased(token, True) if last is Role.STOP else token
                yield cased, left * real * chance * _LISTED, _Place(ahead + 1, Role.SPOKEN)
            left *= 1 - real
