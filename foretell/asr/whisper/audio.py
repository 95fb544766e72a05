"""The encoder's input: the log-mel spectrogram, and which positions of the 30 s window are encoded.

Whisper always encodes 30 s, mostly padding. Stock weights loop when the padding is cut off, because attention
has learned to spend part of its weight there. But the padding's positions are nearly alike, so the *fitted
window* keeps a sparse sample of them, and weights each in attention by the number that it replaces.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from foretell.asr.mel import mel_filters
from foretell.models.whisper import MAX_SOURCE_POSITIONS, Window

N_FFT, HOP_LENGTH = 400, 160
SAMPLES_PER_POSITION = 2 * HOP_LENGTH

# The fitted window's padding positions: all of those just after the audio, a sample of the middle, and all of
# those at the window's end, which the model uses unlike any others.
_LEADING_PADDING, _SAMPLED_PADDING, _TRAILING_PADDING = 16, 32, 16


def log_mel_spectrogram(samples: np.ndarray, n_mels: int, frames: int) -> Tensor:
    """fp32 [frames, n_mels] of the audio, padded with silence."""
    audio = torch.zeros(frames * HOP_LENGTH)
    audio[: len(samples)] = torch.tensor(samples)
    stft = torch.stft(audio, N_FFT, HOP_LENGTH, window=torch.hann_window(N_FFT), return_complex=True)
    spectrum = stft.T[:frames]
    power = torch.addcmul(spectrum.real.square(), spectrum.imag, spectrum.imag)
    mel = (power @ mel_filters(n_mels, N_FFT)).clamp_min_(1e-10).log10_()
    return mel.clamp_min_(mel.max().item() - 8).add_(4).div_(4)


def audio_positions(samples: int) -> int:
    """How many of the encoder's positions hold audio."""
    return -(-samples // SAMPLES_PER_POSITION)


@cache
def full_window() -> Window:
    positions = torch.arange(MAX_SOURCE_POSITIONS)
    return Window(2 * MAX_SOURCE_POSITIONS, positions, positions, torch.zeros(MAX_SOURCE_POSITIONS))


def fitted_window(samples: int) -> Window:
    """The fitted window for this much audio, or the full one if too little padding is left to sample."""
    dense = audio_positions(samples) + _LEADING_PADDING
    stride = (MAX_SOURCE_POSITIONS - _TRAILING_PADDING - dense) / _SAMPLED_PADDING
    if stride < 2:
        return full_window()
    sampled = (dense + stride * (np.arange(_SAMPLED_PADDING) + 0.5)).astype(np.int64)
    trailing = np.arange(MAX_SOURCE_POSITIONS - _TRAILING_PADDING, MAX_SOURCE_POSITIONS)
    positions = np.concatenate([np.arange(dense), sampled, trailing])
    key_bias = np.zeros(len(positions), dtype=np.float32)
    key_bias[dense : dense + _SAMPLED_PADDING] = np.log(stride)
    # The convolutions give the same row for all padding, except for the last, which borders their own zeros.
    sources = np.minimum(positions, dense)
    sources[-1] = dense + 1
    return Window(2 * (dense + 2), *map(torch.from_numpy, (sources, positions, key_bias)))
