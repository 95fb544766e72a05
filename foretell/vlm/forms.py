"""The form of an answer: the grammar or the choices that it is held to, and the text that it begins with."""

import math
from collections.abc import Sequence

from foretell.api.errors import InputError
from foretell.api.vision import ANSWER_FORMS, Choice, Delta, DescribeOptions, Logprob, TokenLogprobs
from foretell.decoding.choices import ChoiceTree
from foretell.decoding.grammar import Grammar, GrammarCompiler
from foretell.vlm.family import answer_space
from foretell.vlm.images import ImageInput
from foretell.vlm.instructions import format_instructions
from foretell.vlm.model import VisionLanguageModel

Turns = Sequence[tuple[str, Sequence[str | ImageInput]]]
"""Each message's role and parts."""


class Forms:
    """Any thread may use it."""

    def __init__(self, model: VisionLanguageModel) -> None:
        config = model.decoder.config
        self._tokenizer, self._space = model.tokenizer, answer_space(model.family)
        self._grammars = GrammarCompiler(
            model.checkpoint.folder / "tokenizer.json", config.vocab_size, config.end_tokens
        )

    def prepare(
        self, turns: Turns, options: DescribeOptions, cache_salt: str
    ) -> tuple[Turns, str | None, Grammar | ChoiceTree | None]:
        """The turns to prompt with, what the output has before the answer's text, and the answer's form."""
        begun = "".join(map(str, turns[-1][1])).lstrip() if turns[-1][0] == "assistant" else None
        *earlier, (role, parts) = turns if begun is None else turns[:-1]
        start = []
        has_form = any(getattr(options, name) for name in ANSWER_FORMS)
        prefix = self._space if has_form else None
        if begun:
            if options.schema and begun[0] in "{[":
                raise InputError("with a schema, the model writes all of the JSON; do not begin it")
            # A space is the start of a token, so the model writes a trailing one again.
            start.append(("assistant", [begun.rstrip(" ")]))
            new_word = begun[-1] == " " or (has_form and (begun[-1].isalpha() or begun[-1] in ":,"))
            prefix = " " * new_word
        if options.logprobs is not None:
            self.token_bytes([])  # loads the vocabulary, on this thread and not on the engine's
        # The form is compiled first, so that only a valid schema is put into words.
        form = self._form(options, prefix or "", cache_salt)
        return [*earlier, (role, [*parts, format_instructions(options)]), *start], prefix, form

    def token_bytes(self, tokens: list[int]) -> bytes:
        return self._grammars.tokenizer.decode_bytes(tokens)

    def _form(self, options: DescribeOptions, prefix: str, cache_salt: str) -> Grammar | ChoiceTree | None:
        if options.choices:
            answers = [self._encode(prefix + choice) for choice in options.choices]
            return ChoiceTree(answers, self._grammars.closing.word_ends)
        end_loops = options.stop_loops and not options.temperature
        for kind in ("schema", "regex", "grammar"):
            if text := getattr(options, kind):
                return self._grammars.compile(kind, text, prefix, end_loops, cache_salt)
        return None

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)


def choice_results(
    options: DescribeOptions, logprobs: Sequence[float], index: int
) -> tuple[tuple[Choice, ...], Delta]:
    """Every choice's probability, and the text of the one that was picked, which counts as one token."""
    pairs = zip(options.choices, logprobs, strict=True)
    scored = [Logprob(token=text, logprob=logprob, utf8=text.encode()) for text, logprob in pairs]
    top = sorted(scored, key=lambda each: -each.logprob)[: options.logprobs]
    tokens = () if options.logprobs is None else (TokenLogprobs(**vars(scored[index]), top=tuple(top)),)
    choices = tuple(Choice(text=each.token, probability=math.exp(each.logprob)) for each in scored)
    return choices, Delta(text=options.choices[index], logprobs=tokens)
