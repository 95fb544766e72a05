"""Whisper's log-mel spectrogram, for only as many frames as the window reads."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from foretell.api.options import SAMPLE_RATE

FFT, HOP = 400, 160


def log_mel(samples: np.ndarray, bins: int, frames: int) -> Tensor:
    """fp32 [frames, bins] of the audio followed by silence."""
    audio = torch.zeros(frames * HOP)
    audio[: len(samples)] = torch.tensor(samples)
    spectrum = torch.stft(audio, FFT, HOP, window=torch.hann_window(FFT), return_complex=True).T[:frames]
    power = torch.addcmul(spectrum.real.square(), spectrum.imag, spectrum.imag)
    mel = (power @ _filters(bins)).clamp_min_(1e-10).log10_()
    return mel.clamp_min_(mel.max().item() - 8).add_(4).div_(4)


@cache
def _filters(bins: int) -> Tensor:
    """[FFT / 2 + 1, bins] equal-area triangles on Slaney's scale: linear to 1 kHz (15 mel), then log."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2 / 1000) / step, bins + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
    hertz = np.linspace(0, SAMPLE_RATE / 2, FFT // 2 + 1)
    triangles = [
        np.interp(hertz, edges[i : i + 3], [0, 2 / (edges[i + 2] - edges[i]), 0]) for i in range(bins)
    ]
    return torch.tensor(np.stack(triangles, axis=1), dtype=torch.float32)
