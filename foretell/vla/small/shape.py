"""What a small policy reads and writes, and its sizes. Its file records all of this."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL.Image import Image, Resampling

from foretell.api.errors import InputError
from foretell.models.weights import SHIPPED_FOLDER
from foretell.vla.actions import ActionSpace

KIND = "policy"
SHIPPED = {
    name: SHIPPED_FOLDER / f"policy-{name}.safetensors" for name in ("metaworld", "metaworld-distilled")
}
SIDE, GRID = 96, 3
"""Along a picture's edge: its pixels, and its tokens."""
HORIZON = 8

_LISTED = 12  # instructions in an error


@dataclass(frozen=True)
class Shape:
    cameras: Sequence[str]
    instructions: Sequence[str]
    """As `plain` gives them."""
    state_mean: Sequence[float]
    state_deviation: Sequence[float]
    low: Sequence[float]
    high: Sequence[float]
    """The values of each dimension's first and last bins."""
    grippers: Sequence[int]
    horizon: int = HORIZON
    width: int = 128
    inner: int = 256
    layers: int = 3

    @cached_property
    def space(self) -> ActionSpace:
        return ActionSpace.between(self.low, self.high, self.grippers)

    @cached_property
    def spellings(self) -> dict[str, list[int]]:
        """Each instruction's words by number, all padded with 0 to one length."""
        split = [instruction.split() for instruction in self.instructions]
        numbers = {word: n for n, word in enumerate(sorted({word for words in split for word in words}), 1)}
        length = max(1, *map(len, split))
        return {" ".join(words): [0] * (length - len(words)) + [numbers[w] for w in words] for words in split}

    def spell(self, instruction: str) -> list[int]:
        """It knows no language beyond its training, so another instruction would move the robot at random."""
        if (words := self.spellings.get(plain(instruction))) is None:
            known = ", ".join(map(repr, self.instructions[:_LISTED]))
            more = " and more" * (len(self.instructions) > _LISTED)
            raise InputError(f"instruction {instruction!r} is not one that this policy knows: {known}{more}")
        return words

    def standard(self, states: Sequence[float] | np.ndarray) -> np.ndarray:
        """With a last column of 1, so that there is a column even if there is no state."""
        standard = (np.asarray(states) - self.state_mean) / self.state_deviation
        return np.concatenate([standard, np.ones((*standard.shape[:-1], 1))], -1)


def plain(instruction: str) -> str:
    return " ".join(re.findall(r"\w+", instruction.casefold()))


def squash(images: Sequence[Image]) -> np.ndarray:
    """uint8 [cameras, SIDE, SIDE, 3]"""
    return np.stack([np.asarray(image.resize((SIDE, SIDE), Resampling.BILINEAR)) for image in images])
