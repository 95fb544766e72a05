"""Lets a model end a value, even if the token that it would end it with is forbidden.

At the last string of an object, a model may want `",` where the grammar needs `"}`. A plain mask then picks
the likeliest token that is left, which is often more text, and the string runs on. The same happens to a
number under `\\d+` when the model wants a full stop. So tokens that end a value in the same way form a group,
and the best allowed token of a group gets the logit of the best forbidden one, if that is higher.
"""

import contextlib
import json
import re

import numpy as np
import torch
from llguidance import LLTokenizer
from torch import Tensor

from foretell.decoding import repetition
from foretell.kernels.batch import upload


class TokenGroups:
    def __init__(self, keys: dict[int, bytes]) -> None:
        """Tokens with equal keys are one group."""
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys.values()))}
        self._table = torch.tensor([[*keys], [numbers[key] for key in keys.values()]])  # tokens, and groups
        self._count = len(numbers)

    def promote(self, logits: Tensor, forbidden: Tensor, rows: list[int]) -> None:
        """Change these rows in place. A maximum is exact, so no row depends on the shape of its tree."""
        tokens, groups = self._table.to(logits.device, non_blocking=True)
        index = upload(rows, logits.device)[:, None], tokens
        values, banned = logits[index], forbidden[index]  # [rows, tokens]
        groups = groups.expand_as(values)

        def group_maxima(values: Tensor) -> Tensor:
            lowest = values.new_full((len(rows), self._count), -torch.inf)
            return lowest.scatter_reduce_(1, groups, values, "amax").gather(1, groups)

        is_best_allowed = values == group_maxima(values.masked_fill(banned, -torch.inf))
        logits[index] = torch.where(is_best_allowed, group_maxima(values), values)


class ClosingTokens:
    """A vocabulary's tokens that end a string, a number or an array."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        texts = [tokenizer.decode_bytes([token]) for token in range(tokenizer.vocab_size)]
        ends = dict.fromkeys(tokenizer.eos_tokens, b"")

        def matching(pattern: bytes) -> list[int]:
            match = re.compile(pattern).match
            return [token for token, text in enumerate(texts) if match(text)]

        quotes = {token: texts[token].partition(b'"')[0] for token in matching(rb'[^"\\]*"')}
        # If `%",` is a token and `%"` is not, `%` is the way to it.
        unclosed = {*quotes.values()} - {texts[token][:-1] for token in quotes}
        starts = {token: text for token, text in enumerate(texts) if text in unclosed}
        self.quotes = TokenGroups(quotes | starts | ends)
        """For a JSON string, grouped by what comes before the quote."""
        self.punctuation = TokenGroups(dict.fromkeys(matching(rb"[.,;!}\]\n]\W*$"), b"") | ends)
        """For everywhere else."""
        self._quote = matching(rb'"\Z')
        self._string_ends, self._number_ends = matching(rb'"'), matching(rb"[,}\]]")
        self._commas, self._joined_commas = matching(rb","), matching(rb'[^"]*"[}\]]*,|[}\]]+,')

    def in_string(self, mask: np.ndarray) -> bool:
        """Whether a JSON string may end here."""
        return bool(mask[self._quote].any())

    def leave_loop(self, mask: np.ndarray, history: str) -> np.ndarray | None:
        """If JSON text is looping, a narrower mask, which ends the string, number, array or object."""
        if not (unit := repetition.loop_in(history, repetition.json_limit)):
            return None
        narrowed, in_string = np.zeros_like(mask), self.in_string(mask)
        if unit.isdigit() or (in_string and '"' not in unit):
            narrowed[self._string_ends if in_string else self._number_ends] = True
        else:  # Each comma becomes a token of its own, which is forbidden after a whole copy of the items.
            narrowed[:] = True
            narrowed[self._joined_commas] = False
            narrowed[self._commas] = not _is_items(unit)
        narrowed &= mask
        return narrowed if narrowed.any() and not np.array_equal(narrowed, mask) else None


def _is_items(text: str) -> bool:
    """Whether it is a comma, and then whole items of an array or whole members of an object."""
    for opening, closing in ("[]", "{}") if text.startswith(",") else ():
        with contextlib.suppress(ValueError, RecursionError):
            return bool(json.loads(opening + text[1:] + closing))
    return False
