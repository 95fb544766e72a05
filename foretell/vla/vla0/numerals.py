"""A chunk as text: each value's bin in decimal digits, and then a space, or the end token after the last.

The grammar allows only twelve tokens, so those are the decoder's whole vocabulary. Tokens 0 to 9 are digits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from foretell.decoding.draft import Draft, Drafter, grow_tree
from foretell.decoding.generation import StopPolicy
from foretell.kernels.batch import upload

SPACE, END = 10, 11
VOCABULARY = 12
DRAFT_NODES = 11
"""With its root, a draft is two tiles of the C kernels. It holds about two numbers from each source."""

# Rough acceptance probabilities. A number's first digits change less often than its last.
_DIGIT_PROBS, _SECOND_CHOICE = (0.9, 0.6, 0.3), 0.4


class Place(NamedTuple):
    """A position in the text."""

    numbers: tuple[int, ...] = ()
    """Those that are complete."""
    digits: tuple[int, ...] = ()
    """Of the next one."""
    value: int = 0
    """What those digits spell."""

    def after(self, *tokens: int) -> "Place":
        numbers, digits, value = self
        for token in tokens:
            if token < SPACE:
                digits, value = (*digits, token), 10 * value + token
            else:
                numbers, digits, value = (*numbers, value), (), 0
        return Place(numbers, digits, value)


def spell(numbers: Sequence[int]) -> list[int]:
    """Each with a space after it."""
    return [token for number in numbers for token in (*map(int, str(number)), SPACE)]


@dataclass(frozen=True)
class Numerals:
    """The grammar of `count` numbers below `bins`, with no sign and no leading zero."""

    bins: int
    count: int

    @property
    def max_tokens(self) -> int:
        """Of one number."""
        return len(spell([self.bins - 1]))

    def allowed(self, place: Place) -> list[int]:
        digits = [d for d in range(10) if place.digits != (0,) and 10 * place.value + d < self.bins]
        return [*digits, END if len(place.numbers) == self.count - 1 else SPACE] if place.digits else digits


class ChunkText(StopPolicy, Drafter):
    """One generation's logit rule, stop policy and drafter.

    Numbers differ in length, so drafts are aligned by number and not by token, as Jacobi iteration's are.
    Each number has up to two guesses: that of the previous chunk, and its value in the action before.
    """

    def __init__(
        self,
        numerals: Numerals,
        prompt_length: int,
        forced: Sequence[int],
        guess: Sequence[int],
        previous: Sequence[int],
        use_guess: bool,
    ) -> None:
        """The numbers are those of a `ChunkRequest`."""
        self._numerals, self._prompt_length, self._previous = numerals, prompt_length, previous
        self._start, self._guess, self._use_guess = Place(tuple(forced)), [*forced, *guess], use_guess

    def numbers(self, output: Sequence[int]) -> list[int]:
        """Those that are complete. Digits that a deadline cut short are no number."""
        return list(self._start.after(*output).numbers[len(self._start.numbers) :])

    def __call__(self, logits: Tensor, output: list[int], draft: Draft) -> None:
        places = [self._start.after(*output)]
        for token, parent in zip(draft.tokens, draft.parents, strict=True):
            places.append(places[parent + 1].after(token))
        allowed = map(self._numerals.allowed, places)
        forbidden = [[token not in tokens for token in range(VOCABULARY)] for tokens in allowed]
        logits.masked_fill_(upload(forbidden, logits.device).bool(), float("-inf"))

    def stop_at_token(self, output: list[int]) -> bool:
        return output[-1] >= SPACE and len(self._start.after(*output).numbers) == len(self._guess)

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        return grow_tree(self._start.after(*tokens[self._prompt_length :]), self._expand, limit)

    def _expand(self, place: Place) -> list[tuple[int, float, Place]]:
        index, depth = len(place.numbers), len(place.digits)
        if index == len(self._guess):
            return []
        allowed = self._numerals.allowed(place)
        probs = {allowed[0]: 1.0} if len(allowed) == 1 else {}
        guesses = [self._guess[index]] if self._use_guess else []
        if self._previous:
            guesses.append((*self._previous, *place.numbers)[index])
        for tokens in (spell([number]) for number in guesses):
            if tuple(tokens[:depth]) == place.digits and tokens[depth] in allowed:
                prob = _DIGIT_PROBS[min(depth, len(_DIGIT_PROBS) - 1)]
                probs.setdefault(tokens[depth], prob * (_SECOND_CHOICE if probs else 1))
        return [(token, prob, place.after(token)) for token, prob in probs.items()]
