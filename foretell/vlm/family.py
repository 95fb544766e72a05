"""What differs between families of vision-language models, and the prompt that a family's template makes."""

from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, Protocol

import numpy as np
from PIL.Image import Image
from torch import Tensor

from foretell.api.errors import ModelError
from foretell.models.tokenizer import Tokenizer
from foretell.vlm.merging import PatchMerger, TileInput


class TiledImage(NamedTuple):
    """A picture as the vision encoder takes it."""

    tiles: Sequence[np.ndarray]  # uint8 [size, size, 3] each
    columns: int
    """Of the grid of tiles, or 0 if the picture is one tile."""


@dataclass(frozen=True, eq=False)
class ImageEmbeddings:
    """A picture as the decoder takes it."""

    keys: Sequence[Hashable]
    """One for each tile, and equal for equal embeddings."""
    tiles: Sequence[Tensor]  # [tokens, width] each
    columns: int


class Turn(NamedTuple):
    role: str
    parts: Sequence[str | ImageEmbeddings]


class SpecialToken(NamedTuple):
    name: str

    def id(self, tokenizer: Tokenizer) -> int:
        if (token := tokenizer.token_to_id(self.name)) is None:
            raise ModelError(f"the model's tokenizer has no token {self.name}")
        return token


class TilePlaceholder(NamedTuple):
    image: ImageEmbeddings
    tile: int


TemplatePart = str | SpecialToken | TilePlaceholder
"""A string is always text, even if it is the name of a special token."""


class Family(Protocol):
    """A vision encoder and a chat template. The decoder is the shared Llama."""

    image_token: SpecialToken
    """The token that stands for each visual embedding."""
    max_tiles: int
    """What the checkpoint's own processor makes of a square picture."""
    tile_size: int
    tokens_per_tile: int
    batch_tiles: int
    """The most tiles for one call of `encode_batch`."""
    merger: PatchMerger

    def tile_image(self, image: Image, max_tiles: int) -> TiledImage:
        """The tiles of the checkpoint's own processor. Any thread may call this."""

    def encode_batch(self, tiles: Sequence[TileInput]) -> Generator[None, None, list[Tensor]]:
        """Each tile's kept tokens, [tokens, width], row by row. It yields between layers."""

    def apply_chat_template(self, turns: Sequence[Turn]) -> list[TemplatePart]:
        """The conversation, up to where the assistant's next answer starts."""


def answer_space(family: Family) -> str:
    """What the model writes before an answer's first word: a space after `Assistant:`, or else nothing."""
    opening = family.apply_chat_template([Turn("user", ["?"])])[-1]
    return " " if isinstance(opening, str) and not opening[-1].isspace() else ""


@dataclass(frozen=True, eq=False)
class Prompt:
    """A conversation as the decoder's input."""

    tokens: list[int]
    embeddings: dict[int, Tensor]
    """Each tile's [tokens, width], by its first position. They replace the image tokens there."""
    keys: list[Hashable]
    """What each position holds. Prompts that start with the same keys start with the same KV rows."""
    boundaries: list[int]
    """Where pictures and messages end: after each special token, and last, unless an answer is begun."""

    @classmethod
    def tokenize(cls, turns: Sequence[Turn], family: Family, tokenizer: Tokenizer) -> "Prompt":
        """The tokenizer must be set to treat the names of special tokens as text.

        A last turn of the assistant's is the start of its answer, and is left open.
        """
        prompt = cls([], {}, [], [0])
        if turns[-1].role == "assistant":
            begun = "".join(map(str, turns[-1].parts))
            template = [*family.apply_chat_template(turns[:-1]), answer_space(family) + begun]
        else:
            template = family.apply_chat_template(turns)
        for kind, run in groupby(template, type):
            # Neighbouring strings are tokenised as one, as a rendered template would be.
            for part in ["".join(map(str, run))] if issubclass(kind, str) else run:
                if isinstance(part, TilePlaceholder):
                    rows = prompt.embeddings[len(prompt.tokens)] = part.image.tiles[part.tile]
                    prompt.tokens.extend([family.image_token.id(tokenizer)] * len(rows))
                    prompt.keys.extend([part.image.keys[part.tile]] * len(rows))
                    continue
                if isinstance(part, SpecialToken):
                    tokens = [part.id(tokenizer)]
                    prompt.boundaries.append(len(prompt.tokens) + 1)
                else:
                    tokens = tokenizer.encode(part, add_special_tokens=False).ids
                prompt.tokens.extend(tokens)
                prompt.keys.extend(tokens)
        if turns[-1].role != "assistant":
            prompt.boundaries.append(len(prompt.tokens))
        return prompt
