"""The encoder's input: the log-mel spectrogram, and which positions of the 30 s window are encoded.

Whisper always encodes 30 s, mostly padding. Stock weights loop when the padding is cut off, because attention
has learned to spend part of its weight there. But the padding's positions are nearly alike, so the *fitted
window* keeps a sparse sample of them, and weights each in attention by the number that it replaces.
"""

import math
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
_CONV_CONTEXT = 2  # the earlier positions whose samples reach a position through the STFT and convolutions


def window_mel(samples: np.ndarray, n_mels: int, window: Window, peak: float = -math.inf) -> Tensor:
    """The frames of an utterance that a window reads. `peak` is the largest value in any earlier frames."""
    first_position = int(window.positions[0] - window.sources[0])
    return log_mel_spectrogram(samples[first_position * SAMPLES_PER_POSITION :], n_mels, window.frames, peak)


def log_mel_spectrogram(samples: np.ndarray, n_mels: int, frames: int, peak: float = -math.inf) -> Tensor:
    """fp32 [frames, n_mels] of the audio, padded with silence. Its floor is 80 dB below the peak."""
    audio = torch.zeros(frames * HOP_LENGTH)
    audio[: len(samples)] = torch.tensor(samples)
    stft = torch.stft(audio, N_FFT, HOP_LENGTH, window=torch.hann_window(N_FFT), return_complex=True)
    spectrum = stft.T[:frames]
    power = torch.addcmul(spectrum.real.square(), spectrum.imag, spectrum.imag)
    mel = (power @ mel_filters(n_mels, N_FFT)).clamp_min_(1e-10).log10_()
    return mel.clamp_min_(max(mel.max().item(), 4 * peak - 4) - 8).add_(4).div_(4)


def audio_positions(samples: int) -> int:
    """How many of the encoder's positions hold audio."""
    return -(-samples // SAMPLES_PER_POSITION)


@cache
def full_window() -> Window:
    positions = torch.arange(MAX_SOURCE_POSITIONS)
    return Window(2 * MAX_SOURCE_POSITIONS, positions, positions, torch.zeros(MAX_SOURCE_POSITIONS))


def fitted_window(samples: int, start: int = 0) -> Window:
    """The fitted window for this much audio, or the full one if too little padding is left to sample.

    It leaves out the positions before `start`, whose keys and values the caller must have.
    """
    dense = audio_positions(samples) + _LEADING_PADDING
    stride = (MAX_SOURCE_POSITIONS - _TRAILING_PADDING - dense) / _SAMPLED_PADDING
    if stride < 2 and not start:
        return full_window()
    sampled = (dense + stride * (np.arange(_SAMPLED_PADDING) + 0.5)).astype(np.int64)
    trailing = np.arange(MAX_SOURCE_POSITIONS - _TRAILING_PADDING, MAX_SOURCE_POSITIONS)
    positions = np.concatenate([np.arange(start, dense), sampled, trailing])
    key_bias = np.zeros(len(positions), dtype=np.float32)
    key_bias[dense - start : -_TRAILING_PADDING] = np.log(stride)
    # The convolutions give the same row for all padding, except for the last, which borders their own zeros.
    sources = np.minimum(positions, dense)
    sources[-1] = dense + 1
    sources -= max(start - _CONV_CONTEXT, 0)
    return Window(2 * int(sources[-1] + 1), *map(torch.from_numpy, (sources, positions, key_bias)))
