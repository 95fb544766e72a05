"""The mel filter bank of Whisper's and Parakeet's features."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from foretell.api.options import SAMPLE_RATE


@cache
def mel_filters(n_mels: int, n_fft: int) -> Tensor:
    """[n_fft / 2 + 1, n_mels] equal-area triangles on Slaney's scale: linear to 1 kHz (15 mel), then log."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2 / 1000) / step, n_mels + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
    hertz = np.linspace(0, SAMPLE_RATE / 2, n_fft // 2 + 1)
    triangles = [
        np.interp(hertz, edges[i : i + 3], [0, 2 / (edges[i + 2] - edges[i]), 0]) for i in range(n_mels)
    ]
    return torch.tensor(np.stack(triangles, axis=1), dtype=torch.float32)
