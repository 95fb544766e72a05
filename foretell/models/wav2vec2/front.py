"""From samples to frames: the convolutions, as linear layers over overlapping views."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, linear

from foretell.kernels import Backend, Linear, Norm
from foretell.models.checkpoint import Checkpoint
from foretell.models.wav2vec2.config import Wav2Vec2Config

_EPS = 1e-5  # of every norm between the convolutions


@dataclass(frozen=True)
class Level:
    """Sums over the first convolution's inputs, which give the statistics of the samples and of its outputs.

    The model normalises by those of a whole utterance. A stream uses those of what it has heard so far.
    """

    count: int
    sums: np.ndarray
    """[kernel]"""
    products: np.ndarray
    """[kernel, kernel]"""

    def __add__(self, other: "Level") -> "Level":
        return Level(self.count + other.count, self.sums + other.sums, self.products + other.products)


class Front:
    def __init__(self, checkpoint: Checkpoint, config: Wav2Vec2Config, backend: Backend) -> None:
        self._config, self._backend = config, backend

        def read(name: str) -> tuple[Tensor, Tensor | None]:
            name = config.prefix + name
            biased = f"{name}.bias" in checkpoint
            return checkpoint[f"{name}.weight"], checkpoint[f"{name}.bias"] if biased else None

        def norm(name: str, eps: float) -> Norm | None:
            return Norm(*read(name), eps) if f"{config.prefix}{name}.weight" in checkpoint else None

        names = [f"feature_extractor.conv_layers.{i}" for i in range(len(config.kernels))]
        weight, bias = read(f"{names[0]}.conv")
        self._weight = weight[:, 0].double().numpy()
        self._bias = np.zeros(len(weight)) if bias is None else bias.double().numpy()
        norms = [norm(f"{name}.layer_norm", _EPS) for name in names]
        self._group_norm = norms[0] if config.group_norm else None
        self._norms = [
            None if config.group_norm else n and n.to(backend.device, backend.dtype) for n in norms
        ]
        self._convolutions: list[Linear] = []
        for name in names[1:]:
            weight, bias = read(f"{name}.conv")
            taps = weight.transpose(1, 2).flatten(1)
            self._convolutions.append(backend.linear(taps, bias, None, "gelu" if config.group_norm else None))
        self._project = backend.linear(
            *read("feature_projection.projection"), norm("feature_projection.layer_norm", config.eps)
        )

    def level(self, samples: np.ndarray) -> Level:
        kernel, stride = self._config.kernels[0], self._config.strides[0]
        inputs = np.lib.stride_tricks.sliding_window_view(samples, kernel)[::stride].astype(np.float64)
        return Level(len(inputs), inputs.sum(0), np.einsum("ti,tj->ij", inputs, inputs))

    def __call__(self, samples: np.ndarray, level: Level) -> Tensor:
        """[frames, width]. Each frame depends on its own samples and the level alone."""
        config, backend = self._config, self._backend
        weight, bias = (torch.from_numpy(x).to(backend.device, torch.float32) for x in self._first(level))
        inputs = torch.from_numpy(samples).to(backend.device).unfold(0, config.kernels[0], config.strides[0])
        x = backend.place(linear(inputs, weight, bias))
        x = gelu(x if self._norms[0] is None else self._norms[0](x))
        for i, convolution in enumerate(self._convolutions, 1):
            x = convolution(overlapping(x, config.kernels[i], config.strides[i]))
            if (norm := self._norms[i]) is not None:
                x = gelu(norm(x))
        return self._project(x)

    def _first(self, level: Level) -> tuple[np.ndarray, np.ndarray]:
        """The first convolution, with the normalising of the samples and its own group norm folded in."""
        weight, bias, mean = self._weight, self._bias, level.sums / level.count
        covariance = level.products / level.count - np.outer(mean, mean)
        if self._config.normalize:
            weight = weight / np.sqrt(max(covariance.diagonal().mean(), 0) + 1e-7)
            bias = bias - weight.sum(1) * mean.mean()
        if (norm := self._group_norm) is not None and norm.bias is not None:
            variance = np.einsum("ci,ij,cj->c", weight, covariance, weight).clip(0)
            weight = weight * (norm.weight.double().numpy() / np.sqrt(variance + _EPS))[:, None]
            bias = norm.bias.double().numpy() - (weight * mean).sum(1)
        return weight, bias


def overlapping(x: Tensor, kernel: int, stride: int) -> Tensor:
    """Contiguous [frames, width] to [outputs, kernel * width], without a copy."""
    frames, width = x.shape
    return x.as_strided(((frames - kernel) // stride + 1, kernel * width), (stride * width, 1))
