"""Drafting from the fast decoder's lattice.

Whisper verifies a tree of the likeliest ways on. Where it writes something else, the drafter works out which
word of the lattice the text has reached, and rejoins there.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from foretell.asr.hybrid.decoder import Slot
from foretell.asr.hybrid.spelling import Spelling
from foretell.decoding.draft import Draft, Verdict
from foretell.decoding.drafters.growth import grow

_MOST_NODES = 16  # per-node Python costs more than larger trees gain
_LISTED, _UNLISTED = (
    0.93,
    0.01,
)  # how likely a word is to be among its slot's guesses, and to be any one other
_MISSED_ONSET = 0.04
_PLACES = 3  # that the text may have reached
_SECOND, _THIRD = 0.7, 0.3  # how often a guess at a second token is listed; how often a third follows

FIRST, PIECE, MARK, SENTENCE = range(4)


class _Place(NamedTuple):
    slot: int
    """The next word's."""
    last: int
    """What kind of token came last."""


class LatticeDrafter:
    def __init__(self, slots: Sequence[Slot], spelling: Spelling, prompt_length: int) -> None:
        self._slots, self._spelling, self._seen = slots, spelling, prompt_length
        self._belief = {0: 1.0}
        """The probability of each slot's being the next word's."""
        self._last = SENTENCE

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        for token in tokens[self._seen :]:
            self._follow(token)
        self._seen = len(tokens)
        return grow(None, self._expand, min(limit, _MOST_NODES))

    def observe(self, verdict: Verdict) -> None:
        """The output itself says all that this drafter needs."""

    def _kind(self, token: int) -> int:
        spelling = self._spelling
        if spelling.starts_word(token):
            return FIRST
        return SENTENCE if spelling.ends_sentence(token) else MARK if spelling.is_mark(token) else PIECE

    def _follow(self, token: int) -> None:
        self._last = self._kind(token)
        if self._last != FIRST:
            return
        spellings, belief = (token, self._spelling.recased(token, False)), dict[int, float]()
        for slot, chance in self._belief.items():
            belief[slot] = belief.get(slot, 0.0) + chance * _MISSED_ONSET * _UNLISTED
            for ahead in range(slot, min(slot + _PLACES, len(self._slots))):
                real, guesses = self._slots[ahead][:2]
                fit = _UNLISTED + sum(p for guess, p in guesses if guess in spellings)
                belief[ahead + 1] = belief.get(ahead + 1, 0.0) + chance * real * fit
                chance *= max(1 - real, 0.05)
        best = sorted(belief, key=belief.__getitem__, reverse=True)[:_PLACES]
        total = sum(belief[slot] for slot in best)
        self._belief = {slot: belief[slot] / total for slot in best}

    def _expand(self, place: _Place | None) -> list[tuple[int, float, _Place | None]]:
        """A token that several places could write next appears once, and leads on from the likeliest."""
        starts = (
            [(place, 1.0)]
            if place
            else [(_Place(s, self._last), p) for s, p in self._belief.items() if p > 0.05]
        )
        children: dict[int, tuple[int, float, _Place | None]] = {}
        for start, chance in starts:
            for token, odds, after in self._successors(start):
                if known := children.get(token):
                    children[token] = token, known[1] + chance * odds, known[2]
                else:
                    children[token] = token, chance * odds, after
        return list(children.values())

    def _successors(self, place: _Place) -> Iterator[tuple[int, float, _Place]]:
        slot, last = place
        left = 1.0
        if last < MARK and slot:
            word = self._slots[slot - 1]
            if last == FIRST and word.more > 0.05:
                for token, chance in word.seconds:
                    yield token, word.more * chance * _SECOND, _Place(slot, PIECE)
            left -= word.more * (1 if last == FIRST else _THIRD)
            for token, chance in word.marks:
                yield token, left * chance, _Place(slot, self._kind(token))
            left *= 1 - sum(chance for _, chance in word.marks)
        # The end token is never drafted: it is the pick that comes free after the last node.
        for ahead in range(slot, len(self._slots)):
            if left < 0.05:
                break
            word = self._slots[ahead]
            for token, chance in word.firsts:
                if (odds := left * word.real * chance * _LISTED) > 0.02:
                    yield (
                        self._spelling.recased(token, True) if last == SENTENCE else token,
                        odds,
                        _Place(ahead + 1, FIRST),
                    )
            left *= 1 - word.real
