"""What a voice reads and writes, and its sizes. Its file records all of this."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from foretell.models.weights import SHIPPED_FOLDER
from foretell.tts.codecs.mimi import MIMI

KIND = "voice"
SHIPPED = {"reports": SHIPPED_FOLDER / "voice-reports.safetensors"}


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
    forms: Sequence[str] = ()
    """The only phrases that it says well, with `<number>` and the names of `choices`. Empty allows any."""
    choices: Mapping[str, str] = field(default_factory=dict)

    @property
    def start(self) -> int:
        return 1 + self.slots * self.size

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.words, self.start + 1)}

    def fits(self, words: Sequence[str]) -> bool:
        return not self.forms or any(pattern.fullmatch(f"{' '.join(words)} ") for pattern in self._patterns)

    @cached_property
    def _patterns(self) -> list[re.Pattern[str]]:
        """A number is made of the words that no form and no choice has."""
        others = set(self.words) - set(words_of(" ".join([*self.forms, *self.choices.values()])))
        slots = {f"<{name}>": f"(?:(?:{'|'.join(words.split())}) )" for name, words in self.choices.items()}
        slots["<number>"] = f"(?:(?:{'|'.join(sorted(others))}) (?:and )?)+"
        parts = ([slots.get(part, f"{part} ") for part in form.split()] for form in self.forms)
        return [re.compile("".join(form)) for form in parts]

    def spell(self, words: Sequence[str]) -> list[int]:
        return [*(self.numbers[word] for word in words), self.start]


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+(?:'\w+)*", text.casefold())
