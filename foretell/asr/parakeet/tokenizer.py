"""Parakeet's SentencePiece tokens: their text, their words, their languages, and hot words made of them."""

import unicodedata
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from foretell.api.errors import OptionError
from foretell.asr.hot_words import ContextGraph, Match
from foretell.models.checkpoint import Checkpoint

_EUROPEAN = "bg cs da de el en es et fi fr hr hu it lt lv mt nl pl pt ro ru sk sl sv uk"
SCRIPTS = {"bg": "CYRILLIC", "ru": "CYRILLIC", "uk": "CYRILLIC", "el": "GREEK"}


class ParakeetTokenizer:
    def __init__(self, checkpoint: Checkpoint, vocab_size: int, blank: int) -> None:
        self._tokenizer, self.blank = checkpoint.tokenizer(split_special_tokens=True), blank
        pieces = [self._tokenizer.id_to_token(token) or "" for token in range(vocab_size)]
        self.texts = ["" if p[:1] + p[-1:] == "<>" else p.replace("\u2581", " ") for p in pieces]
        """Each token's text. The blank, `<unk>` and control tokens have none."""
        self.is_spoken = [any(map(str.isalnum, text)) for text in self.texts]
        self.languages: tuple[str, ...] = ()
        """The languages that the model writes. A checkpoint does not list them, so empty means unknown."""
        if "<|predict_lang|>" in pieces:  # only the European vocabulary has control tokens
            self.languages = tuple(_EUROPEAN.split())
        elif " the" in self.texts and all(text.isascii() for text in self.texts if len(text) > 2):
            self.languages = ("en",)
        self._is_cased = any(text != text.lower() for text in self.texts)
        self._scripts = np.array([script_of(text) for text in self.texts])

    def decode(self, tokens: Iterable[int]) -> str:
        return " ".join("".join(self.texts[token] for token in tokens).split())

    def foreign_tokens(self, languages: Collection[str]) -> np.ndarray:
        """A mask of the Cyrillic or Greek tokens that none of these languages has. All may use Latin."""
        return np.isin(self._scripts, list(set(SCRIPTS.values()) - {SCRIPTS.get(x) for x in languages}))

    def split_words(self, tokens: Sequence[int]) -> list[list[int]]:
        """The indices of each word's tokens. Punctuation between spaces joins a neighbouring word."""
        words: list[list[int]] = []
        opening: list[int] = []
        starts = [i for i, token in enumerate(tokens) if not i or self.texts[token].startswith(" ")]
        for first, last in zip(starts, [*starts[1:], len(tokens)], strict=False):
            if any(self.is_spoken[token] for token in tokens[first:last]):
                words.append([*opening, *range(first, last)])
                opening = []
            else:
                (words[-1] if words else opening).extend(range(first, last))
        return words

    def encode_variants(self, text: str) -> list[list[int]]:
        """A hot word's tokens in each case that the model may write it in, without marks that it lacks."""
        text = " ".join(unicodedata.normalize("NFKC", text).replace("\u2019", "'").split())
        forms = [text if self._is_cased else text.lower()]
        if self._is_cased and self._tokenizer.token_to_id(text[0].upper()) is not None:
            forms.append(text[0].upper() + text[1:])
        variants = [self._encode(form) for form in dict.fromkeys(forms)]
        if not any(self.is_spoken[token] for token in variants[0]):
            raise OptionError(f"the hot word {text!r} has nothing that this model can spell")
        return variants

    def _encode(self, text: str) -> list[int]:
        spelled = ""
        for character in text:
            forms = (character, unicodedata.normalize("NFD", character)[0])  # with and without its accent
            known = next((f for f in forms if self._tokenizer.token_to_id(f) is not None), None)
            if known is None and character.isalnum():
                raise OptionError(f"this model cannot spell the {character!r} in {text!r}")
            spelled += known or " "
        return list(self._tokenizer.encode(" ".join(spelled.split()), add_special_tokens=False).ids)


def script_of(text: str) -> str:
    """Unicode's name for the script of the first letter."""
    return next((unicodedata.name(c, "?").split()[0] for c in text if c.isalpha()), "")


class WordGraph(ContextGraph):
    """Hot words that match only as whole words. In the graph, the blank stands for a word's boundary."""

    def __init__(self, tokenizer: ParakeetTokenizer, phrases: Iterable[tuple[Sequence[int], float]]) -> None:
        self._tokenizer, self._boundary = tokenizer, tokenizer.blank
        super().__init__(
            ([*(symbol for token in tokens for symbol in self._symbols(token)), self._boundary], bonus)
            for tokens, bonus in phrases
        )

    def _symbols(self, token: int) -> tuple[int, ...]:
        if token == self._boundary:
            return (token,)
        inside = self._tokenizer.is_spoken[token] and not self._tokenizer.texts[token].startswith(" ")
        return (token,) if inside else (self._boundary, token)

    def continuations(self, match: Match) -> set[int]:
        return super().continuations(match) - {self._boundary}

    def step(self, match: Match, token: int) -> tuple[Match, float]:
        total = 0.0
        for symbol in self._symbols(token):
            match, change = super().step(match, symbol)
            total += change
        return match, total
