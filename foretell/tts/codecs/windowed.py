"""X-codec2 and NeuCodec, through transformers. They are not causal, so they decode overlapping windows."""

from math import prod

import torch
from torch import Tensor

from foretell.api.errors import ModelError
from foretell.kernels import Backend
from foretell.models.checkpoint import Checkpoint

LOOK_BACK, LOOK_AHEAD = 50, 5
"""Frames, as NeuTTS streams. Windows fade into each other over one frame."""


class Windowed:
    first_frames = 25 + LOOK_AHEAD

    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        from transformers import AutoModel

        try:
            model = AutoModel.from_pretrained(checkpoint.folder, dtype=torch.float32, use_safetensors=True)
        except Exception as error:  # the library raises many kinds
            raise ModelError(f"cannot load the codec {checkpoint.name}: {error}") from error
        model.semantic_encoder = model.acoustic_encoder = None  # most of its memory
        self._model, self._device, config = model.to(backend.device).eval(), backend.device, model.config
        self.sample_rate: int = getattr(config, "output_sampling_rate", None) or config.sampling_rate
        self.frame_samples: int = config.hop_length
        self.size: int = prod(config.quantization_levels)

    def start(self) -> "_Decoding":
        return _Decoding(self)

    def decode(self, codes: Tensor) -> Tensor:
        samples: Tensor = self._model.decode(audio_codes=codes.T[None].to(self._device)).audio_values
        return samples.flatten().float().cpu()


class _Decoding:
    def __init__(self, codec: Windowed) -> None:
        self._codec, self._codes, self._done = codec, torch.empty(0, 1, dtype=torch.int64), 0
        self._overlap = torch.empty(0)

    def push(self, codes: Tensor, *, last: bool) -> Tensor:
        self._codes = torch.cat([self._codes, codes])
        end, hop = len(self._codes) - (0 if last else LOOK_AHEAD), self._codec.frame_samples
        if end <= self._done:
            return torch.empty(0)
        first = max(self._done - LOOK_BACK, 0)
        samples = self._codec.decode(self._codes[first:])[(self._done - first) * hop :]
        faded, count = len(self._overlap), (end - self._done) * hop
        samples[:faded] = self._overlap.lerp(samples[:faded], torch.linspace(0, 1, faded))
        self._done, self._overlap = end, samples[count : count + hop]
        return samples[:count]
