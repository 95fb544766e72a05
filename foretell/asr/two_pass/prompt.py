"""A prompt's names, as hot words for Parakeet, which reads no prompt."""

import re

from foretell.api.options import MAX_HOT_WORD_CHARACTERS, HotWord
from foretell.asr.two_pass.lexicon import Lexicon

_WORD = re.compile(r"\w+(?:[-'.]\w+)*")
_MAX_NAMES = 100


def prompt_names(prompt: str, language: str, lexicon: Lexicon) -> list[HotWord]:
    """The prompt's words that are rare in the language, or have a capital inside a sentence."""
    names: dict[str, None] = {}
    for match in _WORD.finditer(prompt.replace("\u2019", "'")):
        word, before = match.group().removesuffix("'s"), prompt[max(match.start() - 8, 0) : match.start()]
        opens_sentence = before.rstrip(" \t\"'(«“")[-1:] in ("", *".?!\n")
        has_capital = any(map(str.isupper, word[1:] if opens_sentence or word.startswith("I'") else word))
        is_word = 1 < len(word) <= MAX_HOT_WORD_CHARACTERS and any(map(str.isalpha, word))
        if is_word and (has_capital or not lexicon.is_common(word, language)):
            names[word] = None
    return [HotWord(name) for name in names][-_MAX_NAMES:]
