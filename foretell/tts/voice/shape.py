"""What a voice reads and writes, and its sizes. Its file records all of this."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from foretell.tts.codecs.mimi import MIMI

KIND = "voice"
SHIPPED = {"reports": Path(__file__).with_name("reports.safetensors")}


@dataclass(frozen=True)
class Shape:
    """The tokens are the stop token, the codes, a token that ends the text, and the words."""

    words: Sequence[str]
    most_words: int
    """In a phrase."""
    codec: str = MIMI
    size: int = 2048
    slots: int = 4
    width: int = 256
    inner: int = 512
    layers: int = 6

    @property
    def start(self) -> int:
        return 1 + self.slots * self.size

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.words, self.start + 1)}

    def spell(self, words: Sequence[str]) -> list[int]:
        return [*(self.numbers[word] for word in words), self.start]


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+(?:'\w+)*", text.casefold())
