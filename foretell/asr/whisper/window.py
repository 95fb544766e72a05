"""The fitted encoder window.

Whisper always hears 30 s, mostly padding, and stock weights loop when the padding is cut off: attention has
learned to spend part of its weight there. The padding's positions are nearly alike, though. So the fitted
window keeps a sparse sample of them and lets each count in attention for the neighbours that it replaces.
"""

from functools import cache

import numpy as np
import torch

from foretell.asr.whisper.features import HOP
from foretell.models.whisper import MAX_SOURCE_POSITIONS, Window

POSITION_SAMPLES = 2 * HOP
WINDOW_SAMPLES = MAX_SOURCE_POSITIONS * POSITION_SAMPLES

_MARGIN = 16  # positions kept whole after the audio
_SAMPLED = 32  # positions that stand for the rest of the padding
_LAST = 16  # positions kept whole at the window's end, which the model uses unlike any others


def audio_positions(samples: int) -> int:
    return -(-samples // POSITION_SAMPLES)


@cache
def full_window() -> Window:
    positions = torch.arange(MAX_SOURCE_POSITIONS)
    return Window(2 * MAX_SOURCE_POSITIONS, positions, positions, torch.zeros(MAX_SOURCE_POSITIONS))


def first_window(samples: int, option: str) -> Window:
    """The window that a request's `window` option asks for."""
    return fitted_window(samples) if option == "fit" else full_window()


def fitted_window(samples: int) -> Window:
    """The full window itself when the audio leaves too little padding to sample."""
    whole = audio_positions(samples) + _MARGIN
    span = (MAX_SOURCE_POSITIONS - _LAST - whole) / _SAMPLED
    if span < 2:
        return full_window()
    sampled = (whole + span * (np.arange(_SAMPLED) + 0.5)).astype(np.int64)
    positions = np.concatenate(
        [np.arange(whole), sampled, np.arange(MAX_SOURCE_POSITIONS - _LAST, MAX_SOURCE_POSITIONS)]
    )
    key_bias = np.zeros(len(positions), dtype=np.float32)
    key_bias[whole : whole + _SAMPLED] = np.log(span)
    # The convolutions give all padding the same row, but for the last, which borders their own zeros.
    sources = np.minimum(positions, whole)
    sources[-1] = whole + 1
    return Window(2 * (whole + 2), *map(torch.from_numpy, (sources, positions, key_bias)))
