"""One script for a stream's Chinese. Whisper picks Simplified or Traditional anew for each utterance."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from opencc import OpenCC

from foretell.api.options import TranscribeOptions
from foretell.asr.language import split_tag

_CHINESE = ("zh", "yue")
# OpenCC's conversion from Simplified for each subtag that implies Traditional, most specific first.
_TRADITIONAL = {"hk": "s2hk", "mo": "s2hk", "tw": "s2tw", "yue": "s2hk", "hant": "s2tw"}


@cache
def _converter(name: str) -> OpenCC:
    return OpenCC(name)


def _convert(text: str, *names: str) -> str:
    for name in names:
        text = _converter(name).convert(text)
    return text


@dataclass(frozen=True)
class ChineseScript:
    traditional: str | None
    """OpenCC's conversion to the Traditional characters of a region. None is Simplified."""
    hot_words: tuple[str, ...]
    """These keep the characters that they were given in."""

    @classmethod
    def of(cls, options: TranscribeOptions) -> "ChineseScript":
        """The script that a language tag names, or else that of the prompt, or else Simplified."""
        hot_words = tuple(word.text.strip() for word in options.hot_words if not word.text.isascii())
        tags = [split_tag(tag) for tag in options.languages]
        subtags = {subtag for tag in tags if tag[0] in _CHINESE for subtag in tag}
        named = next((name for subtag, name in _TRADITIONAL.items() if subtag in subtags), None)
        if "hans" in subtags or (named is None and subtags & {"cn", "sg"}):
            return cls(None, hot_words)
        examples = "".join([options.prompt, *hot_words])
        if named is None and not examples.isascii() and _convert(examples, "t2s") != examples:
            named = "s2tw"
        return cls(named, hot_words)

    def convert(self, pieces: Sequence[str], language: str) -> list[str]:
        """The pieces of one text, in this script. A character's form can depend on its neighbours."""
        if language not in _CHINESE or not pieces:
            return list(pieces)
        text = self._convert("".join(pieces))
        for word in self.hot_words:
            text = text.replace(self._convert(word), word)
        ends = list(accumulate(map(len, pieces[:-1])))  # OpenCC writes one character for each
        return [text[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]

    def _convert(self, text: str) -> str:
        simplified = _convert(text, "t2s")
        if self.traditional is not None:
            return _convert(simplified, self.traditional)
        # `t2s` keeps Taiwan's variants, such as 著 for 着. `tw2s` knows them, but needs Traditional input.
        return text if simplified == text else _convert(simplified, "s2tw", "tw2s")
