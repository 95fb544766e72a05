"""The part that each of Whisper's tokens plays in the text."""

from enum import IntEnum
from functools import cache

from foretell.asr.whisper.vocabulary import Vocabulary


class Role(IntEnum):
    """In the order in which they may follow one another."""

    SPOKEN = 0
    """A word or a piece of one: it has audio of its own."""
    JOINED = 1
    """A hyphen, or what follows an apostrophe."""
    MARK = 2
    STOP = 3
    """A mark that ends a sentence."""


class Spelling:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.end = vocabulary.end
        self.role, self.recased = cache(self._role), cache(self._recased)

    def text(self, token: int) -> str:
        return self._vocabulary.spell(token).decode(errors="replace")

    def _role(self, token: int) -> Role:
        first = self.text(token)[:1]
        if first in (".", "?", "!"):
            return Role.STOP
        return Role.MARK if first in (",", ":", ";") else Role.JOINED if first in ("'", "-") else Role.SPOKEN

    def _recased(self, token: int, upper: bool) -> int:
        """A word's first token with its first letter in this case, if there is such a token."""
        text = self.text(token)
        other = self._vocabulary.encode(text[:2].upper() + text[2:] if upper else text[:2].lower() + text[2:])
        return other[0] if len(other) == 1 and text.startswith(" ") else token
