"""Lets a model end or start a value, even if the token that it would do that with is forbidden.

At the last string of an object, a model may want `",` where the grammar needs `"}`. A plain mask then picks
the likeliest token that is left, which is often more text, and the string runs on. The same happens to a
number under `\\d+` when the model wants a full stop, and `[` gets `]` when it wants a line break. So tokens
that do one job form a group, and the best allowed token of a group gets the probability of the forbidden
ones too.
"""

import contextlib
import json
import re
from collections.abc import Callable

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
        self._tokens, self._groups = np.array([*keys]), np.array([numbers[key] for key in keys.values()])
        self._count = len(numbers)

    def promote(self, logits: Tensor, masks: dict[int, np.ndarray]) -> None:
        """Change the rows that have these masks, in place. In fp64, rounding does not show in the result."""
        device = logits.device
        index = upload([*masks], device)[:, None], upload(self._tokens, device)
        allowed = upload([mask[self._tokens] for mask in masks.values()], device).bool()
        values = logits[index].double()  # [rows, tokens]
        groups = upload(self._groups, device).long().expand_as(values)

        def by_group(values: Tensor, reduce: str) -> Tensor:
            result = values.new_zeros(len(masks), self._count)
            return result.scatter_reduce_(1, groups, values, reduce).gather(1, groups)

        top = values.amax(1, keepdim=True)
        weights = (values - top).exp_()
        is_best = allowed & (weights == by_group(weights * allowed, "amax"))
        promoted = (weights + by_group(weights * ~allowed, "sum")).log_() + top
        logits[index] = torch.where(is_best, promoted, values).to(logits.dtype)


class ClosingTokens:
    """A vocabulary's tokens that end a word, a string, a number or an array."""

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
        values = matching(rb'\s*(?:[\["{]*|-|\d|true|false|null)\Z')
        self.openings = TokenGroups(dict.fromkeys(values, b""))
        """For just after an opening bracket, where a model wants a line break, and then a first item."""
        ids = {text: token for token, text in enumerate(texts)}
        self._quoted = {
            ids[text]: ids[text + b'"']
            for text, empty in {b" ": b" ", b"[": b"[]", b" [": b" []", b"{": b"{}", b" {": b" {}"}.items()
            if ids.keys() >= {text, text + b'"', empty}
        }
        """For a token that may come before a quote, the one that has the quote too."""
        pairs = {token: texts[pair[0]] for pair in self._quoted.items() for token in pair}
        self.punctuation = TokenGroups(dict.fromkeys(matching(rb"[.,;!}\]\n]\W*$"), b"") | ends | pairs)
        """For everywhere else."""
        self.word_ends = sorted({*matching(rb"[^0-9A-Za-z\x80-\xff]"), *ends})
        """Those that do not go on with a word or a number."""
        self._quote, self._space = matching(rb'"\Z'), matching(rb" \Z")
        self._unquoted = np.array([not text.startswith((b'"', b"]", b"}")) for text in texts])
        self._string_ends, self._number_ends = matching(rb'"'), matching(rb"[,}\]]")
        self._commas, self._joined_commas = matching(rb","), matching(rb'[^"]*"[}\]]*,|[}\]]+,')

    def json_groups(self, mask: np.ndarray, history: str) -> TokenGroups:
        """The groups for the place in JSON text that has this mask."""
        if history.endswith(("[", "{")) and not mask[self._space].any():
            return self.openings
        return self.quotes if self._in_string(mask) else self.punctuation

    def _in_string(self, mask: np.ndarray) -> bool:
        return bool(mask[self._quote].any())

    def join_quotes(self, mask: np.ndarray, mask_after: Callable[[int], np.ndarray]) -> None:
        """Forbid `[` where a string must follow and `["` is allowed. A quote alone reads as a closing one."""
        if 2 * np.count_nonzero(mask) < len(mask):  # not within a string
            for token, quoted in self._quoted.items():
                if mask[token] and mask[quoted] and not (mask_after(token) & self._unquoted).any():
                    mask[token] = False

    def leave_loop(self, mask: np.ndarray, history: str) -> bool:
        """If JSON text is looping, narrow the mask. Returns whether it now forces the loop's end."""
        if not (unit := repetition.loop_in(history, repetition.json_limit)):
            return False
        narrowed, in_string = np.zeros_like(mask), self._in_string(mask)
        if ends := unit.isdigit() or (in_string and '"' not in unit.replace('\\"', "")):
            narrowed[self._string_ends if in_string else self._number_ends] = True
        else:  # Each comma becomes a token of its own, which is forbidden after a whole copy of the items.
            narrowed[:], ends = True, _is_items(unit)
            narrowed[self._joined_commas] = False
            narrowed[self._commas] = not ends
        if not (narrowed & mask).any():  # The schema asks for more.
            return False
        mask &= narrowed
        return ends


def _is_items(text: str) -> bool:
    """Whether it is a comma, and then whole items of an array or whole members of an object."""
    for opening, closing in ("[]", "{}") if text.startswith(",") else ():
        with contextlib.suppress(ValueError, RecursionError):
            return bool(json.loads(opening + text[1:] + closing))
    return False
