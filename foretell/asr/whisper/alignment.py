"""When each token was spoken, from cross-attention, by Whisper's dynamic time warping.

Two steps differ from the reference. The median filter runs on the mean of the heads, not on each head. And
standardising has a floor: without one, audio that no token attended to turns into noise that outweighs the
real peaks, which is just when the guard needs the alignment.
"""

import numpy as np
from torch import Tensor

from foretell.api.options import SAMPLE_RATE
from foretell.asr.whisper.window import POSITION_SAMPLES

_MEDIAN_WIDTH = 7
_LEAST_DEVIATION = 3e-3
_SECONDS = POSITION_SAMPLES / SAMPLE_RATE


def align(attention: Tensor) -> np.ndarray:
    """Each token's start, in seconds from the utterance's. `attention` is [heads, tokens, positions]."""
    centred = attention - attention.mean(1, keepdim=True)
    deviation = centred.square().mean(1, keepdim=True).sqrt_().clamp_min_(_LEAST_DEVIATION)
    matrix = _median(centred.div_(deviation).mean(0).numpy())
    starts: np.ndarray = warp(-matrix) * _SECONDS
    return starts


def _median(matrix: np.ndarray) -> np.ndarray:
    """A running median along each row, by an odd-even sort of shifted copies, which vectorises."""
    padded = np.pad(matrix, ((0, 0), (_MEDIAN_WIDTH // 2,) * 2), mode="reflect")
    copies = [padded[:, shift : shift + matrix.shape[1]] for shift in range(_MEDIAN_WIDTH)]
    for turn in range(_MEDIAN_WIDTH):
        for i in range(turn % 2, _MEDIAN_WIDTH - 1, 2):
            copies[i : i + 2] = np.minimum(copies[i], copies[i + 1]), np.maximum(copies[i], copies[i + 1])
    return copies[_MEDIAN_WIDTH // 2]


def warp(cost: np.ndarray) -> np.ndarray:
    """The column at which the cheapest monotonic path from corner to corner enters each row."""
    rows, columns = cost.shape
    through = np.cumsum(cost, axis=1, dtype=np.float64)
    # totals[i, j + 1] is the cheapest path to (i - 1, j). A path enters a row once and then runs along it,
    # so a whole row is one running minimum.
    totals = np.full((rows + 1, columns + 1), np.inf)
    totals[0, 0] = 0
    entries = cost - through
    for i in range(rows):
        entries[i] += np.minimum(totals[i, :-1], totals[i, 1:])
        totals[i + 1, 1:] = through[i] + np.minimum.accumulate(entries[i])

    starts, column = np.zeros(rows, dtype=np.int64), columns - 1
    for i in reversed(range(rows)):
        starts[i] = column = int(entries[i, : column + 1].argmin())
        if totals[i, column] < totals[i, column + 1]:
            column -= 1
    return starts
