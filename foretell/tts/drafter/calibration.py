"""Chooses the groups' thresholds: the largest groups within which tokens can be swapped unheard."""

import logging
import re
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

import torch
from torch import Tensor

from foretell.api.errors import InputError
from foretell.tts import groups
from foretell.tts.codecs.codec import Codec
from foretell.tts.model import SpeechModel
from foretell.tts.reading import read_aloud

logger = logging.getLogger(__name__)

Hear = Callable[[Tensor, int], str]
"""From samples and their rate to text."""

SIZES = (4, 8, 16, 32, 64, 128)
_SWAPPED = 0.15
_MOST_CHANGED = 0.05


class Calibration(NamedTuple):
    size: int
    thresholds: list[float]
    changed: dict[int, float]
    """For each size that was tried, the share of the words heard that swapping changed."""


def calibrate(model: SpeechModel, codec: Codec, phrases: Sequence[Tensor], hear: Hear) -> Calibration:
    """`phrases` are whole frames of the model's tokens."""

    def words(tokens: Tensor) -> list[str]:
        text = hear(codec.start().push(model.codes(tokens.tolist()), last=True), codec.sample_rate)
        try:
            text = read_aloud(text, model.layout.scripts)
        except InputError:
            return []
        return re.findall(r"[\u3400-\u9fff]|[^\W\u3400-\u9fff]+", text.casefold())

    vectors, heard = groups.directions(model), [*map(words, phrases)]
    best = Calibration(1, [1.0] * len(vectors), {})
    for size in SIZES if any(heard) else ():
        thresholds = groups.thresholds_for(vectors, [size] * len(vectors))
        offsets, members = groups.build(vectors, thresholds)
        swapped = (
            words(swap(tokens, offsets, members, _SWAPPED, seed)) for seed, tokens in enumerate(phrases)
        )
        best.changed[size] = round(sum(map(_changes, heard, swapped)) / sum(map(len, heard)), 4)
        logger.info("Swaps within groups of %d change %.1f%% of the words", size, 100 * best.changed[size])
        if best.changed[size] > _MOST_CHANGED:
            break
        best = Calibration(size, thresholds, best.changed)
    return best


def swap(tokens: Tensor, offsets: Tensor, members: Tensor, share: float, seed: int) -> Tensor:
    """A share of the tokens become a random member of the group that they seed."""
    chosen, places = torch.rand(2, len(tokens), generator=torch.Generator().manual_seed(seed))
    others = members[offsets[tokens - 1] + (places * offsets.diff()[tokens - 1]).long()]
    return torch.where(chosen < share, others, tokens)


def _changes(before: list[str], after: list[str]) -> int:
    edits = SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    return sum(max(b - a, d - c) for kind, a, b, c, d in edits if kind != "equal")
