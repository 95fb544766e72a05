"""A CTC model's labels, which are characters, and conversion between them and text."""

import re
import unicodedata
from collections.abc import Iterable

from foretell.api.errors import ModelError, OptionError
from foretell.models.checkpoint import Checkpoint


class CtcTokenizer:
    def __init__(self, checkpoint: Checkpoint, labels: int) -> None:
        vocab = checkpoint.json("vocab.json")
        if not all(isinstance(label, int) for label in vocab.values()):
            raise ModelError(f"{checkpoint.name} has a vocabulary for each language, which is not supported")
        settings = {}
        if checkpoint.has("tokenizer_config.json"):
            settings = checkpoint.json("tokenizer_config.json")
        delimiter = settings.get("word_delimiter_token") or "|"
        if not isinstance(delimiter, str) or delimiter not in vocab:
            raise ModelError(f"vocab.json of {checkpoint.name} has no label that separates words")
        self.blank: int = checkpoint.config.get("pad_token_id", 0)
        self.space: int = vocab[delimiter]
        self._texts = [""] * labels
        for text, label in vocab.items():
            special = len(text) > 2 and text[0] + text[-1] in ("<>", "[]")
            if label < labels and label != self.blank and not special:
                self._texts[label] = " " if label == self.space else text
        self._labels = {text: label for label, text in enumerate(self._texts) if text}
        self.special = [label for label, text in enumerate(self._texts) if not text and label != self.blank]
        """Labels such as `<unk>`, which have no text and are not the blank."""

    def __len__(self) -> int:
        return len(self._texts)

    def decode(self, labels: Iterable[int]) -> str:
        return "".join(self._texts[label] for label in labels)

    def encode(self, text: str) -> list[int]:
        """Labels in the model's case, without the accents and marks that it lacks. A hyphen is a space."""
        labels: list[int] = []
        for character in " ".join(unicodedata.normalize("NFC", text).replace("\u2019", "'").split()):
            unaccented = unicodedata.normalize("NFD", character)[0]
            forms = (form for c in (character, unaccented) for form in (c, c.upper(), c.lower()))
            label = next((self._labels[form] for form in forms if form in self._labels), None)
            if label is None and character.isalnum():
                raise OptionError(f"this model cannot spell the {character!r} in {text!r}")
            if label is None and unicodedata.category(character) == "Pd":
                label = self.space
            if label is not None and (label != self.space or labels[-1:] not in ([], [self.space])):
                labels.append(label)
        return labels[:-1] if labels[-1:] == [self.space] else labels


def to_sentence_case(text: str) -> str:
    """Recase text that is all in one case, since a language model expects ordinary prose."""
    if not (text.isupper() or text.islower()):
        return text
    text = re.sub(r"\bi\b", "I", text.lower())
    return text[0].upper() + text[1:]
