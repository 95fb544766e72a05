"""What a search of either head gives: tokens with their frames."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

TokenMask = np.ndarray
"""A boolean for each token of the vocabulary."""


class Emission(NamedTuple):
    token: int
    logprob: float
    frames: tuple[int, int]


@dataclass(frozen=True)
class Hypothesis:
    tokens: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    frames: tuple[tuple[int, int], ...] = ()
    """Each token's encoder frames, as `[first, last)`. One that shares its frame with the next has none."""
    score: float = 0.0
    """A beam search's log-probability over the alignments that it kept, plus the bonuses for hot words."""

    @classmethod
    def of(cls, emissions: Iterable[Emission], score: float = 0.0) -> "Hypothesis":
        tokens, logprobs, frames = list(zip(*emissions, strict=True)) or ((), (), ())
        return cls(tokens, logprobs, frames, score)

    @property
    def confidence(self) -> float:
        """The geometric mean of the tokens' probabilities, or 0 if there are none."""
        return math.exp(sum(self.logprobs) / len(self.logprobs)) if self.logprobs else 0.0
