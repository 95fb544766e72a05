"""Leaving out fillers such as "uh", which Parakeet writes and Whisper does not."""

import re
from collections.abc import Sequence
from dataclasses import replace

from foretell.api.events import Word
from foretell.api.options import HotWord

_ANY_LANGUAGE = "u+h+m*|e+h+m+|h+m+|m{3,}"
# Each language has its own, because "um" is a word in German and Portuguese, and "er" in German and Dutch.
_BY_LANGUAGE = {
    "en": "u+m+|erm?|eh|ah|mm",
    "de": "ä+h+m*|ö+h+m*",
    "fr": "h?eu+h+|heu|hum",
    **dict.fromkeys(("es", "it", "nl", "pt"), "e+h+"),
    **dict.fromkeys(("da", "sv", "fi"), "[eøö]+h+m*|öö+"),
    "pl": "y{2,}|e{2,}",
    **dict.fromkeys(("ru", "uk"), "\u044d[\u044d-]*\u043c*"),
}
_UNITS = ("mm", "hm", "Ah")
_STOPS = ".,?!…"


def is_filler(word: str, language: str) -> bool:
    letters = word.strip(_STOPS)
    pattern = f"{_ANY_LANGUAGE}|{_BY_LANGUAGE.get(language, _ANY_LANGUAGE)}"
    is_acronym = len(letters) > 1 and letters.isupper()
    return not is_acronym and re.fullmatch(pattern, letters.lower()) is not None


def may_be_false_start(word: str, language: str) -> bool:
    """Whether it is a lone letter, as in "m more". Only the audio can tell that from "n nodes"."""
    return language == "en" and re.fullmatch("[b-hj-z]", word) is not None


def find_fillers(words: Sequence[Word], language: str, hot_words: Sequence[HotWord]) -> list[bool]:
    """Whether each word is a filler. A hot word is not, nor is a unit within a phrase, as in "35 mm"."""
    wanted = {part.casefold() for word in hot_words for part in word.text.split()}
    flags, in_phrase = [], False
    for word in words:
        letters = word.word.strip(_STOPS)
        is_meant = letters.casefold() in wanted or (in_phrase and letters in _UNITS)
        flags.append(not is_meant and is_filler(letters, language))
        in_phrase = word.word[-1].isalnum()
    return flags


def without_fillers(words: Sequence[Word], flags: Sequence[bool]) -> list[Word]:
    """The unflagged words. A filler's capital moves to the next word, its stop to the one before."""
    kept, capitalize = list[Word](), False
    for word, flagged in zip(words, flags, strict=True):
        if not flagged:
            kept.append(replace(word, word=word.word[:1].upper() + word.word[1:]) if capitalize else word)
            capitalize = False
            continue
        capitalize = capitalize or word.word[:1].isupper()
        if kept and word.word[-1] in ".?!" and kept[-1].word[-1] not in ".?!":
            kept[-1] = replace(kept[-1], word=kept[-1].word.rstrip(",") + word.word[-1])
    return kept
