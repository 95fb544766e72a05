"""The part that each of Whisper's tokens plays in a word."""

from functools import cache

from foretell.asr.whisper.vocabulary import Vocabulary


class Spelling:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.end = vocabulary.end
        self.text = cache(self._text)
        self.recased = cache(self._recased)

    def _text(self, token: int) -> str:
        return self._vocabulary.spell(token).decode(errors="replace")

    def _recased(self, token: int, upper: bool) -> int:
        """The token with its first letter in this case, if there is such a token."""
        text = self.text(token)
        other = self._vocabulary.encode(text[:2].upper() + text[2:] if upper else text[:2].lower() + text[2:])
        return other[0] if len(other) == 1 and self.starts_word(token) else token

    def starts_word(self, token: int) -> bool:
        return self.text(token).startswith(" ")

    def is_mark(self, token: int) -> bool:
        text = self.text(token)
        return text[:1] in (",", ".", "?", "!", ":", ";") and not any(c.isalnum() for c in text)

    def ends_sentence(self, token: int) -> bool:
        return self.text(token)[:1] in (".", "?", "!")
