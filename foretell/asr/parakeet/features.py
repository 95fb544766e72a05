"""The encoder's input: a log-mel spectrogram in which each bin is normalised over the utterance."""

import numpy as np
import torch
from torch import Tensor

from foretell.api.errors import ModelError
from foretell.api.options import SAMPLE_RATE
from foretell.asr.mel import mel_filters
from foretell.models.checkpoint import Checkpoint


class FeatureExtractor:
    def __init__(self, checkpoint: Checkpoint, num_mel_bins: int) -> None:
        settings = {}
        if checkpoint.has("preprocessor_config.json"):
            settings = checkpoint.json("preprocessor_config.json")
        elif checkpoint.has("processor_config.json"):
            settings = checkpoint.json("processor_config.json").get("feature_extractor", {})
        if settings.get("sampling_rate", SAMPLE_RATE) != SAMPLE_RATE:
            raise ModelError(f"{checkpoint.name} is not a model of audio at {SAMPLE_RATE} Hz")
        self.hop_length: int = settings.get("hop_length", 160)
        self._n_fft: int = settings.get("n_fft", 512)
        self._preemphasis: float = settings.get("preemphasis", 0.97) or 0.0
        self._window = torch.hann_window(settings.get("win_length", 400), periodic=False)
        self._filters = mel_filters(num_mel_bins, self._n_fft)

    def num_frames(self, samples: int) -> int:
        """Less audio is padded to two frames, the fewest that have a standard deviation."""
        return max(samples // self.hop_length, 2)

    def __call__(self, samples: np.ndarray) -> Tensor:
        """fp32 [frames, mels]"""
        frames, window = self.num_frames(len(samples)), self._window
        audio = np.zeros(max(len(samples), frames * self.hop_length), dtype=np.float32)
        audio[: len(samples)] = samples
        audio[1:] -= self._preemphasis * audio[:-1]
        stft = torch.stft(
            torch.from_numpy(audio),
            *(self._n_fft, self.hop_length, len(window), window),
            pad_mode="constant",
            return_complex=True,
        )
        spectrum = stft.T[:frames]
        power = torch.addcmul(spectrum.real.square(), spectrum.imag, spectrum.imag)
        mel = (power @ self._filters).add_(2**-24).log_()
        mel -= mel[0].clone()  # a constant bin is now exactly zero, so no rounding is scaled up into noise
        mel -= mel.mean(0)
        return mel.div_(mel.square().sum(0).div_(frames - 1).sqrt_().add_(1e-5))
