"""Which language some words are in, by their frequencies in the wordfreq package.

Frequencies are on the Zipf scale: the base-10 logarithm of a word's count in a billion words.
"""

import re
from collections.abc import Iterable, Mapping, Sequence

import wordfreq

from foretell.api.events import Word
from foretell.asr.parakeet.tokenizer import SCRIPTS, script_of

_LISTS = {"hr": "sh"}  # wordfreq's codes, where they differ from Whisper's
_COMMON, _UNLISTED = 4.0, 2.0  # only a common word is evidence for another language
_KNOWN = 3.5  # a recognizer needs no help to spell a word as frequent as this
_TYPICAL, _PHRASE = 5.0, 4  # the frequency of a typical word in speech, and the fewest words of a phrase
_TOKEN = re.compile(r"[^\W\d_]+(?:'[^\W\d_]+)?")

# The log-odds at which words are foreign. "the" has 2.1 against German, and is the usual kind of slip. But
# "die" has 2.4 for German against English, so other languages need more.
_FOREIGN_ENGLISH, _FOREIGN = 1.7, 3.0


class Lexicon:
    def __init__(self, languages: Iterable[str]) -> None:
        """It knows those of `languages` that wordfreq has, which leaves out Estonian and Maltese."""
        files, self._common = wordfreq.available_languages("small"), dict[str, dict[str, float]]()
        for language in languages:
            if file := files.get(_LISTS.get(language, language)):
                bands = wordfreq.read_cBpack(file)[: round(100 * (9 - _COMMON))]
                zipfs = map(wordfreq.cB_to_zipf, range(0, -len(bands), -1))
                self._common[language] = {w: z for band, z in zip(bands, zipfs, strict=True) for w in band}

    def rivals(self, words: Sequence[Word], language: str) -> dict[str, float]:
        """For each other language, the base-10 log-odds that the words are in it and not in `language`."""
        tokens = [token for word in words for token in _TOKEN.findall(word.word.casefold())]
        if language in self._common:
            own, rivals = sum(_zipf(token, language) for token in tokens), self._common.keys() - {language}
        else:  # With no list of its own, a language can be told only from a phrase of English.
            own = _TYPICAL * len(tokens)
            rivals = self._common.keys() & {"en"} if len(tokens) >= _PHRASE else set()
        return {
            rival: sum(self._common[rival].get(token, _UNLISTED) for token in tokens) - own
            for rival in rivals
        }

    def is_foreign(self, words: Sequence[Word], language: str) -> bool:
        return _is_foreign(self.rivals(words, language))

    def may_be_foreign(self, words: Sequence[Word], language: str) -> bool:
        """Whether any run of the words is foreign, or the language is one that this cannot judge."""
        best: dict[str, float] = {}  # for each rival, the highest log-odds of a run that ends here
        for word in words:
            best = {
                rival: max(best.get(rival, 0), 0) + x for rival, x in self.rivals([word], language).items()
            }
            if _is_foreign(best):
                return True
        return language not in self._common

    def is_common(self, word: str, language: str) -> bool:
        return language not in self._common or _zipf(word, language) >= _KNOWN


def has_foreign_script(words: Sequence[Word], language: str) -> bool:
    """Whether they have Cyrillic or Greek letters, and the language does not. Any language may use Latin."""
    scripts = {script_of(word.word) for word in words} & set(SCRIPTS.values())
    return bool(scripts - {SCRIPTS.get(language)})


def _is_foreign(rivals: Mapping[str, float]) -> bool:
    return rivals.get("en", 0) >= _FOREIGN_ENGLISH or max(rivals.values(), default=0) >= _FOREIGN


def _zipf(word: str, language: str) -> float:
    return float(wordfreq.zipf_frequency(word, _LISTS.get(language, language), "small", _UNLISTED))
