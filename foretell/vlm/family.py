"""What differs between families of vision-language models. Their decoder is the shared one."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from PIL.Image import Image
from torch import Tensor

from foretell.api.errors import ModelError
from foretell.models.tokenizer import Tokenizer


@dataclass(frozen=True, eq=False)
class Tiles:
    """A picture as the vision tower takes it."""

    pixels: Sequence[np.ndarray]
    """uint8 [size, size, 3] for each tile."""
    columns: int
    """Of the grid that was cut, or 0 if the picture is one tile."""


@dataclass(frozen=True, eq=False)
class Sight:
    """A picture as the decoder takes it."""

    key: bytes
    """Equal for equal embeddings."""
    embeddings: Sequence[Tensor]
    """[tokens, width] for each tile."""
    columns: int


class Turn(NamedTuple):
    role: str
    parts: Sequence[str | Sight]


class Special(NamedTuple):
    name: str

    def token(self, tokenizer: Tokenizer) -> int:
        number = tokenizer.token_to_id(self.name)
        if number is None:
            raise ModelError(f"the model's tokenizer has no token {self.name}")
        return number


class Slot(NamedTuple):
    """The place of one tile's embeddings."""

    sight: Sight
    tile: int


Piece = str | Special | Slot
"""Of a prompt. A string is always text, whatever it spells."""


class Family(Protocol):
    placeholder: Special
    """The token that stands for each visual embedding."""
    most_tiles: int
    """What the checkpoint's own processor makes of a square picture."""
    tile_tokens: int

    def cut(self, picture: Image, budget: int) -> Tiles:
        """At most `budget` tiles. Any thread may call this."""

    def encode(self, tile: np.ndarray) -> Generator[None, None, Tensor]:
        """[tile_tokens, width], row by row over a square grid. It pauses now and then."""

    def spell(self, turns: Sequence[Turn]) -> list[Piece]:
        """The chat template, up to where the assistant's next answer starts."""
