"""Drafting under a grammar: its forced tokens, and those of another drafter's guesses that it allows."""

import time
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from foretell.decoding.draft import ROOT, Draft, Drafter, Verdict, grow_tree
from foretell.decoding.grammar import Grammar, GrammarState

_FEW_TOKENS = 64
"""Where the grammar allows no more than these, it guesses among them."""
_MAX_SECONDS = 0.008
"""Of parsing for one draft, so that a grammar whose masks are slow does not hold up a batch."""
_MIN_PATH_PROB = 0.06
"""Higher than for other drafters, since each node costs a parser state and a mask, verified or not."""

# Rough probabilities that a JSON value ends at its next token. A right guess brings the next key with it.
_STRING_ENDS, _NUMBER_ENDS = 0.1, 0.5

_Node = tuple[GrammarState, int, int | None]
"""A state, the token that led to it, and the other drafter's node of the same path, if it has one."""


class GrammarGuide:
    """Keeps a drafter that runs a model within the grammar, so that it spends no step on what is known."""

    def __init__(self, grammar: Grammar, prompt_length: int) -> None:
        self._grammar, self._prompt_length = grammar, prompt_length
        self._end_tokens = grammar.tokenizer.eos_tokens

    def start(self, tokens: Sequence[int], draft: Draft) -> None:
        """Begin on an empty draft that follows `tokens`."""
        self._draft, self._seconds = draft, 0.0
        self._states = {ROOT: self._grammar.state(tokens[self._prompt_length :])}

    def allowed(self, node: int, guesses: dict[int, float]) -> dict[int, float]:
        """The guesses that may follow a node. They share the probability of the forbidden ones."""
        if self._seconds > _MAX_SECONDS:
            return {}
        began, state = time.thread_time(), self._states[node]
        if state.forced:
            guesses = {state.forced[0]: 1.0}
        allowed = {token: prob for token, prob in guesses.items() if state.allows(token)}
        total = sum(allowed.values()) + max(1 - sum(guesses.values()), 0)
        self._seconds += time.thread_time() - began
        return {token: prob / total for token, prob in allowed.items() if token not in self._end_tokens}

    def add_forced(self, node: int, limit: int) -> int | None:
        """Add the tokens that must follow a node. Returns the last node, if there is a choice after it."""
        draft = self._draft
        state = self._states[draft.parents[node]].after(draft.tokens[node])
        while state.forced:
            if (token := state.forced[0]) in self._end_tokens or len(draft) >= limit:
                return None
            node, state = draft.add(token, node, 1.0), state.after(token)
        self._states[node] = state
        return node


class GrammarDrafter:
    """Forced tokens follow every node, so a guess that closes a value brings the next key with it."""

    def __init__(self, grammar: Grammar, prompt_length: int, inner: Drafter | None = None) -> None:
        self._grammar, self._prompt_length, self._inner = grammar, prompt_length, inner
        self._digits, self._number_ends = self._tokens(*"0123456789"), self._tokens(",", "}", "},", "]")
        self._string_ends = self._tokens('",', '"}', '"},', '"]')

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        guesses = self._inner.propose(tokens, limit) if self._inner else Draft()
        children: dict[int | None, dict[int, int]] = defaultdict(dict)  # by parent and token
        for node, (token, parent) in enumerate(zip(guesses.tokens, guesses.parents, strict=True)):
            children[parent].setdefault(token, node)
        deadline, parsed = time.thread_time() + _MAX_SECONDS, list[GrammarState]()

        def expand(node: _Node) -> list[tuple[int, float, _Node]]:
            state, last, below = *node[:2], children[node[2]]
            if time.thread_time() > deadline:
                return []
            parsed.append(state)
            probs = self._probs(state, last, {token: guesses.accept_probs[at] for token, at in below.items()})
            return [
                (token, prob, (state.after(token), token, below.get(token)))
                for token, prob in probs.items()
                if token not in state.tokenizer.eos_tokens  # The pass gives that after the last node anyway.
            ]

        root: _Node = self._grammar.state(tokens[self._prompt_length :]), tokens[-1], ROOT
        draft = grow_tree(root, expand, limit, _MIN_PATH_PROB)
        # Nodes are expanded in their order, after the root. The others would each cost the pass a mask.
        draft = draft.select(range(min(len(parsed) - 1, len(draft))))
        draft.forced = {node for node, parent in enumerate(draft.parents) if parsed[parent + 1].forced}
        return draft

    def observe(self, verdict: Verdict) -> None:
        if self._inner:
            self._inner.observe(verdict)

    def _probs(self, state: GrammarState, last: int, guesses: dict[int, float]) -> dict[int, float]:
        """The acceptance probability of each token that is worth drafting after the token `last`."""
        if state.forced:
            return {state.forced[0]: 1.0}
        probs = {token: prob for token, prob in guesses.items() if state.mask[token]}

        def share_out(tokens: list[int], share: float) -> None:
            """Give the allowed ones a share of the probability that is left."""
            allowed, left = [token for token in tokens if state.mask[token]], max(1 - sum(probs.values()), 0)
            probs.update({token: probs.get(token, 0) + share * left / len(allowed) for token in allowed})

        if np.count_nonzero(state.mask) <= _FEW_TOKENS:
            share_out(self._number_ends if last in self._digits else [], _NUMBER_ENDS)
            share_out(_likely_tokens(state), 0.9)
        elif self._grammar.kind == "schema":
            share_out(self._string_ends, _STRING_ENDS)
        return probs

    def _tokens(self, *texts: str) -> list[int]:
        """Those of the texts that are one token."""
        return [
            tokens[0] for tokens in map(self._grammar.tokenizer.greedy_tokenize, texts) if len(tokens) == 1
        ]


def _likely_tokens(state: GrammarState) -> list[int]:
    """The whole words among a few allowed tokens, such as `true` and `false` but not `tr`.

    If there are none, it is the token for the forced bytes alone or with a quote, which opens a value.
    """
    tokenizer = state.tokenizer
    texts = {token: tokenizer.decode_bytes([token]) for token in np.flatnonzero(state.mask).tolist()}
    words = {token: text for token, text in texts.items() if text.strip().isalnum()}
    whole = [t for t, text in words.items() if sum(other.startswith(text) for other in words.values()) == 1]
    forced_bytes = state.matcher.compute_ff_bytes()
    return whole or [token for token, text in texts.items() if text in (forced_bytes, forced_bytes + b'"')]
