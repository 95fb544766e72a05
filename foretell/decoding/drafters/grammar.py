"""Drafting under a grammar: its forced tokens, and those of another drafter's guesses that it allows."""

import time
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from foretell.decoding.draft import ROOT, Draft, Drafter, Verdict, grow_tree
from foretell.decoding.grammar import Grammar, GrammarState

_FEW_TOKENS = 64
"""Where the grammar allows no more than these, it guesses among them."""
_MAX_SECONDS = 0.005
"""Of parsing for one draft, so that a grammar whose masks are slow does not hold up a batch."""

_Node = tuple[GrammarState, int | None]
"""A state, and the node of the other drafter's tree that has the same path, if any has."""


class GrammarDrafter:
    """Forced tokens follow every node, so a guess that closes a value brings the next key with it."""

    def __init__(self, grammar: Grammar, prompt_length: int, inner: Drafter | None = None) -> None:
        self._grammar, self._prompt_length, self._inner = grammar, prompt_length, inner

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        guesses = self._inner.propose(tokens, limit) if self._inner else Draft()
        children: dict[int | None, dict[int, int]] = defaultdict(dict)  # by parent and token
        for node, (token, parent) in enumerate(zip(guesses.tokens, guesses.parents, strict=True)):
            children[parent].setdefault(token, node)
        deadline = time.thread_time() + _MAX_SECONDS

        def expand(node: _Node) -> list[tuple[int, float, _Node]]:
            state, guessed = node[0], children[node[1]]
            if time.thread_time() > deadline:
                return []
            probs = _probs(state, {token: guesses.accept_probs[at] for token, at in guessed.items()})
            # The pass that accepts the last token of the text gives the end token too.
            ends = state.tokenizer.eos_tokens
            return [(t, prob, (state.after(t), guessed.get(t))) for t, prob in probs.items() if t not in ends]

        return grow_tree((self._grammar.state(tokens[self._prompt_length :]), ROOT), expand, limit)

    def observe(self, verdict: Verdict) -> None:
        if self._inner:
            self._inner.observe(verdict)


def _probs(state: GrammarState, guesses: dict[int, float]) -> dict[int, float]:
    """The acceptance probability of each token that is worth drafting in this state."""
    if state.forced:
        return {state.forced[0]: 1.0}
    probs = {token: prob for token, prob in guesses.items() if state.mask[token]}
    if np.count_nonzero(state.mask) <= _FEW_TOKENS and (likely := _likely_tokens(state)):
        share = 0.9 * max(1 - sum(probs.values()), 0) / len(likely)
        probs |= {token: probs.get(token, 0) + share for token in likely}
    return probs


def _likely_tokens(state: GrammarState) -> list[int]:
    """The whole words among a few allowed tokens, such as `true` and `false` but not `tr`.

    If there are none, it is the token for the forced bytes alone, such as the quote that opens a string.
    """
    tokenizer = state.tokenizer
    texts = {token: tokenizer.decode_bytes([token]) for token in np.flatnonzero(state.mask).tolist()}
    words = {token: text for token, text in texts.items() if text.strip().isalnum()}
    whole = [t for t, text in words.items() if sum(other.startswith(text) for other in words.values()) == 1]
    forced_bytes = state.matcher.compute_ff_bytes()
    return whole or [token for token, text in texts.items() if text == forced_bytes]
