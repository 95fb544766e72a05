"""Structured output: a grammar masks the logits at every node of a draft tree. llguidance does the parsing.

`GrammarCompiler.compile` runs on the caller's thread, and gives the `Grammar` of one generation. That is the
generation's logit rule, and `GrammarDrafter` drafts from the same states.
"""

import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from torch import Tensor

from foretell.api.errors import ModelError, OptionError
from foretell.decoding.closing import ClosingTokens, TokenGroups
from foretell.decoding.draft import Draft
from foretell.decoding.json_schema import close_objects, decimals_as_numbers
from foretell.decoding.repetition import extended

GrammarKind = Literal["schema", "regex", "grammar"]

_LIMITS = LLParserLimits(verbose_errors=False)
_MAX_ENDING = 32  # tokens. `Grammar.ending` walks a forced run after every pass.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_TRIAL = """
import resource, sys, threading
from concurrent.futures import ThreadPoolExecutor
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

def trial():
    grammar, limits = sys.stdin.buffer.read().decode(), LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=limits)
    too_long = len(matcher.compute_ff_bytes()) > 30_000 and "it forces too long a text"
    matcher.compute_bitmask()
    sys.stdout.buffer.write((too_long or matcher.get_error()).encode())

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_CPU, (1, 1))
threading.stack_size(1 << 20)
ThreadPoolExecutor().submit(trial).result()
"""


class GrammarCompiler:
    """Compiles grammars for one model's vocabulary. Any thread may use it."""

    def __init__(self, tokenizer_file: Path, vocab_size: int, end_tokens: Collection[int]) -> None:
        self._file, self._vocab_size, self._end_tokens = tokenizer_file, vocab_size, end_tokens

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        """Loaded on first use, since that takes a quarter of a second."""
        try:
            return LLTokenizer(str(self._file), self._vocab_size, list(self._end_tokens))
        except ValueError as error:
            raise ModelError(f"llguidance cannot use this model's tokenizer: {error}") from error

    @cached_property
    def closing(self) -> ClosingTokens:
        return ClosingTokens(self.tokenizer)

    def compile(
        self, kind: GrammarKind, text: str, prefix: str = "", end_loops: bool = False, cache_salt: str = ""
    ) -> "Grammar":
        """`prefix` is fixed text that comes first, such as the space with which a model starts an answer.

        With `end_loops`, a JSON string, number or array that loops is closed. A grammar compiles faster the
        second time, but only under the same `cache_salt`, or its speed would show that another had used it.
        """
        definition = _definition(kind, text, prefix, cache_salt)
        matcher = LLMatcher(self.tokenizer, definition, log_level=0, limits=_LIMITS)
        grammar = Grammar(kind, matcher, self, end_loops)
        grammar.check()
        return grammar


@lru_cache(64)
def _definition(kind: GrammarKind, text: str, prefix: str, _cache_salt: str) -> str:
    """The grammar in llguidance's own format, once it is known to compile.

    llguidance's limits miss some grammars: a long chain of rules overflows its stack, and `(a{9999}){9999}`
    runs for a second. So a new grammar is first tried in a process that has a small stack and one second.
    """
    try:
        if kind == "schema":
            schema = close_objects(decimals_as_numbers(json.loads(text)))
            inner = LLMatcher.grammar_from_json_schema(schema, _JSON_STYLE)
        else:
            inner = grammar_from(kind, text)
    except (ValueError, RecursionError) as error:
        raise _refusal(kind, str(error)) from None
    answer = {"lark_grammar": inner} if kind == "grammar" else json.loads(inner)["grammars"][0]
    start = {"lark_grammar": f"start: {json.dumps(prefix) if prefix else ''} @answer"}
    definition = json.dumps({"grammars": [start, answer | {"name": "answer"}]})

    trial = subprocess.run([sys.executable, "-Pc", _TRIAL], input=definition.encode(), capture_output=True)
    if trial.returncode < 0:
        raise _refusal(kind, "it is too large or too deeply nested")
    trial.check_returncode()
    if trial.stdout:
        raise _refusal(kind, trial.stdout.decode())
    return definition


def _refusal(kind: GrammarKind, reason: str) -> OptionError:
    reason = " ".join(reason.replace("<non-verbose/>", "").split())
    return OptionError(f"the {kind} cannot be used: {reason:.300}")


class Grammar:
    """One generation's logit rule. An end token is allowed only where the text is complete."""

    def __init__(
        self, kind: GrammarKind, matcher: LLMatcher, compiler: GrammarCompiler, end_loops: bool
    ) -> None:
        self.kind, self.tokenizer, self.closing = kind, compiler.tokenizer, compiler.closing
        self.ended_loop = False
        """Whether a string, number or array of the output was closed because it looped."""
        json_tokens = self.closing if kind == "schema" else None
        self._state, self._length = GrammarState(self.tokenizer, json_tokens, end_loops, matcher), 0

    def state(self, output: Sequence[int]) -> "GrammarState":
        """The state after `output`, which may only grow from call to call."""
        for token in output[self._length :]:
            self.ended_loop |= self._state.leaves_loop
            self._state = self._state.after(token)
        self._length = len(output)
        return self._state

    def __call__(self, logits: Tensor, output: list[int], draft: Draft) -> None:
        # Nothing at or below a forbidden token can be accepted, so those rows have no state and no mask.
        states: list[GrammarState | None] = [self.state(output)]
        for token, parent in zip(draft.tokens, draft.parents, strict=True):
            above = states[parent + 1]
            states.append(above.after(token) if above and above.allows(token) else None)

        masks = defaultdict[TokenGroups, dict[int, np.ndarray]](dict)  # by row
        for row, state in enumerate(states):
            if state and not state.forced:
                groups = self.closing.punctuation
                if self.kind == "schema":
                    groups = self.closing.json_groups(state.mask, state.history)
                masks[groups][row] = state.mask
        for groups, their_masks in masks.items():
            groups.promote(logits, their_masks)
        for values, state in zip(logits, states, strict=True):
            if state and state.forced:
                values.fill_(-torch.inf)[state.forced[0]].fill_(0)
            elif state:
                values.add_(_bias(np.packbits(state.mask).tobytes(), len(values), logits.device))

    def ending(self, output: Sequence[int]) -> list[int]:
        """The rest of the output with its end token, if that is short and forced. Otherwise it is empty."""
        state, tokens = self.state(output), list[int]()
        while state.forced and len(tokens) < _MAX_ENDING:
            tokens.append(state.forced[0])
            if tokens[-1] in self.tokenizer.eos_tokens:
                return tokens
            state = state.after(tokens[-1])
        return []

    def check(self, output: Sequence[int] = ()) -> None:
        """Raise if the parser has failed. It then allows only an end token, so other streams go on."""
        if error := self.state(output).matcher.get_error():
            raise _refusal(self.kind, error)


@lru_cache(64)
def _bias(mask: bytes, size: int, device: torch.device) -> Tensor:
    """0 for the allowed tokens and -inf for the others. Most nodes share a few masks, such as a string's."""
    allowed = np.unpackbits(np.frombuffer(mask, np.uint8), count=size)
    return torch.from_numpy(np.array([-np.inf, 0], np.float32).take(allowed)).to(device, non_blocking=True)


class GrammarState:
    """The parser after some tokens. Each state is computed once, whether a draft or a mask asks first."""

    def __init__(
        self,
        tokenizer: LLTokenizer,
        json_tokens: ClosingTokens | None,
        end_loops: bool,
        base: LLMatcher,
        unread: Sequence[int] = (),
        history: str = "",
    ) -> None:
        """`base` has yet to read `unread`, and stays as it is. Only JSON has `json_tokens`."""
        self.tokenizer, self._json, self._end_loops = tokenizer, json_tokens, end_loops
        self._base, self._unread, self.history = base, unread, history
        self.leaves_loop = False
        """Whether `mask` was narrowed to end a loop."""
        self._children: dict[int, GrammarState] = {}

    @cached_property
    def matcher(self) -> LLMatcher:
        matcher = self._base.deep_copy()
        matcher.consume_tokens(list(self._unread))
        return matcher

    @cached_property
    def forced(self) -> Sequence[int]:
        """The tokens that must come next."""
        if self.matcher.is_stopped():
            return [self.tokenizer.eos_token]
        return self.matcher.compute_ff_tokens()

    @cached_property
    def mask(self) -> np.ndarray:
        """bool [vocabulary]: the tokens that may come next, where none is forced."""
        mask = self._parser_mask()
        if self._json:
            self._json.join_quotes(mask, self._parser_mask)
            self.leaves_loop = self._end_loops and self._json.leave_loop(mask, self.history)
        return mask

    def _parser_mask(self, next_token: int | None = None) -> np.ndarray:
        matcher = self.matcher
        if next_token is not None:
            (matcher := matcher.deep_copy()).consume_token(next_token)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=self.tokenizer.vocab_size, bitorder="little").view(bool)

    def allows(self, token: int) -> bool:
        return token == self.forced[0] if self.forced else bool(self.mask[token])

    def after(self, token: int) -> "GrammarState":
        """The state after an allowed token. Within a run of forced tokens, the parser does no work."""
        if token not in self._children:
            base, unread = (self._base, self._unread) if self.forced else (self.matcher, ())
            history = extended(self.history, self.tokenizer.decode_str([token]))
            child = GrammarState(self.tokenizer, self._json, self._end_loops, base, [*unread, token], history)
            if len(self.forced) > 1:
                child.forced = self.forced[1:]
            self._children[token] = child
        return self._children[token]
