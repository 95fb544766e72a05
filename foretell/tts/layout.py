"""The one adapter between a speech language model and the rest: its prompt, codes, stop token and codec."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Said(NamedTuple):
    """A phrase and its speech, in the checkpoint's tokens. A model that has many voices carries it on."""

    phrase: str
    tokens: Sequence[int]


@dataclass(kw_only=True)
class Layout(ABC):
    first_code: int
    """Code `c` of slot `s` is token `first_code + s * size + c`."""
    size: int
    slots: int
    """Codebooks. A frame is one token of each, in order."""
    stop: int
    codec: str
    """A hub name or a folder."""
    temperature: float
    top_k: int
    scripts: tuple[str, ...] = ("LATIN",)

    def phrases(self, sentence: str) -> list[str]:
        """What is generated in one go, from `read_aloud`'s text. Raises if the model cannot say it."""
        return [sentence]

    @abstractmethod
    def prompt(self, phrase: str, before: Said | None) -> list[int]: ...
