"""A CTC model's labels."""

import re
import unicodedata
from collections.abc import Iterable

from foretell.api.errors import ModelError, OptionError
from foretell.models.checkpoint import Checkpoint


class Alphabet:
    def __init__(self, checkpoint: Checkpoint, labels: int) -> None:
        numbers = checkpoint.json("vocab.json")
        if not all(isinstance(number, int) for number in numbers.values()):
            raise ModelError(f"{checkpoint.name} has a vocabulary for each language, which is not supported")
        settings = {}
        if (checkpoint.folder / "tokenizer_config.json").exists():
            settings = checkpoint.json("tokenizer_config.json")
        delimiter = settings.get("word_delimiter_token") or "|"
        if not isinstance(delimiter, str) or delimiter not in numbers:
            raise ModelError(f"vocab.json of {checkpoint.name} has no label that separates words")
        self.blank: int = checkpoint.config.get("pad_token_id", 0)
        self.space: int = numbers[delimiter]
        self._spellings = [""] * labels
        for spelling, number in numbers.items():
            special = len(spelling) > 2 and spelling[0] + spelling[-1] in ("<>", "[]")
            if number < labels and number != self.blank and not special:
                self._spellings[number] = " " if number == self.space else spelling
        self._numbers = {spelling: number for number, spelling in enumerate(self._spellings) if spelling}
        self.silent = [n for n, spelling in enumerate(self._spellings) if not spelling and n != self.blank]
        """Labels that spell nothing and are not the blank."""

    def __len__(self) -> int:
        return len(self._spellings)

    def spell(self, labels: Iterable[int]) -> str:
        return "".join(self._spellings[label] for label in labels)

    def encode(self, text: str) -> list[int]:
        """In the model's case. Accents and punctuation that it lacks are dropped, and a hyphen is a space."""
        labels: list[int] = []
        for character in " ".join(unicodedata.normalize("NFC", text).replace("\u2019", "'").split()):
            bare = unicodedata.normalize("NFD", character)[0]
            forms = (form for c in (character, bare) for form in (c, c.upper(), c.lower()))
            label = next((self._numbers[form] for form in forms if form in self._numbers), None)
            if label is None and character.isalnum():
                raise OptionError(f"this model cannot spell the {character!r} in {text!r}")
            if label is None and unicodedata.category(character) == "Pd":
                label = self.space
            if label is not None and (label != self.space or labels[-1:] not in ([], [self.space])):
                labels.append(label)
        return labels[:-1] if labels[-1:] == [self.space] else labels


def as_prose(text: str) -> str:
    """Text of one case as a language model is used to it."""
    if not (text.isupper() or text.islower()):
        return text
    text = re.sub(r"\bi\b", "I", text.lower())
    return text[0].upper() + text[1:]
