"""The transformer over frames, and the CTC head."""

from collections.abc import Callable, Generator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from foretell.kernels import Activation, Backend, Linear, Norm
from foretell.models.checkpoint import Checkpoint
from foretell.models.wav2vec2.config import Wav2Vec2Config
from foretell.models.wav2vec2.front import Front, overlapping

_SLICE = 50  # frames that the front takes at a time: its first layer holds 64 rows for each

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Queries, keys and values of [frames, heads, size] to [frames, width]."""


def _read_norm(checkpoint: Checkpoint, name: str, eps: float) -> Norm:
    return Norm(checkpoint[f"{name}.weight"], checkpoint[f"{name}.bias"], eps)


class Layer:
    def __init__(self, checkpoint: Checkpoint, config: Wav2Vec2Config, backend: Backend, name: str) -> None:
        def linear(*parts: str, norm: Norm | None = None, activation: Activation | None = None) -> Linear:
            weight, bias = (
                torch.cat([checkpoint[f"{name}.{p}.{x}"] for p in parts]) for x in ("weight", "bias")
            )
            return backend.linear(weight, bias, norm if config.norm_first else None, activation)

        norms = [
            _read_norm(checkpoint, f"{name}.{n}", config.eps) for n in ("layer_norm", "final_layer_norm")
        ]
        self._heads = config.heads
        self._qkv = linear(*(f"attention.{part}_proj" for part in "qkv"), norm=norms[0])
        self._out = linear("attention.out_proj")
        self._up = linear("feed_forward.intermediate_dense", norm=norms[1], activation="gelu")
        self._down = linear("feed_forward.output_dense")
        self._norms_after = [] if config.norm_first else [n.to(backend.device, backend.dtype) for n in norms]

    def __call__(self, x: Tensor, attend: Attend) -> Tensor:
        x = self._out(attend(*self._qkv(x).view(len(x), 3, self._heads, -1).unbind(1)), x)
        if self._norms_after:
            x = self._norms_after[0](x)
        x = self._down(self._up(x), x)
        return self._norms_after[1](x) if self._norms_after else x


class Wav2Vec2:
    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        self.config = config = Wav2Vec2Config.read(checkpoint)
        self.backend = backend
        self.front = Front(checkpoint, config, backend)
        name = f"{config.prefix}encoder"
        self.layers = [Layer(checkpoint, config, backend, f"{name}.layers.{i}") for i in range(config.layers)]
        self._norm = _read_norm(checkpoint, f"{name}.layer_norm", config.eps).to(
            backend.device, backend.dtype
        )
        # Not in int8: it is small, and every label depends on it.
        self._head = backend.place(checkpoint["lm_head.weight"]), backend.place(checkpoint["lm_head.bias"])
        self.labels = len(self._head[1])

        name += ".pos_conv_embed.conv"
        keys = ("weight_g", "weight_v")
        if f"{name}.weight_g" not in checkpoint:
            keys = ("parametrizations.weight.original0", "parametrizations.weight.original1")
        gain, direction = (checkpoint[f"{name}.{key}"].float() for key in keys)
        weight = gain * direction / direction.norm(dim=(0, 1), keepdim=True)
        groups = config.position_groups
        self._positions = [
            backend.linear(taps.transpose(1, 2).flatten(1), bias, None, "gelu")
            for taps, bias in zip(weight.chunk(groups), checkpoint[f"{name}.bias"].chunk(groups), strict=True)
        ]

    def embed(self, features: Tensor, first: int) -> Tensor:
        """The first layer's input for `features[first:]`. Earlier rows are context for the position code."""
        kernel, groups = self.config.position_kernel, self.config.position_groups
        padded = pad(features, (0, 0, kernel // 2, (kernel - 1) // 2))[first:]
        grouped = padded.view(len(padded), groups, -1).transpose(0, 1).contiguous()
        codes = [code(overlapping(x, kernel, 1)) for code, x in zip(self._positions, grouped, strict=True)]
        x = torch.cat(codes, dim=1).add_(features[first:])
        return x if self.config.norm_first else self._norm(x)

    def finish(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """From the last layer's output: the hidden states, and fp32 logits of [frames, labels]."""
        hidden = self._norm(x) if self.config.norm_first else x
        return hidden, torch.nn.functional.linear(hidden, *self._head).float()

    def whole(self, samples: np.ndarray, attend: Attend | None = None) -> Generator[None, None, Tensor]:
        """The logits of a whole utterance of at least one frame. It pauses after each slice and layer."""
        config, level, slices = self.config, self.front.level(samples), []
        for first in range(0, config.frames(len(samples)), _SLICE):
            at = first * config.hop
            slices.append(self.front(samples[at : at + (_SLICE - 1) * config.hop + config.reach], level))
            yield
        x = self.embed(torch.cat(slices), 0)
        for layer in self.layers:
            yield
            x = layer(x, attend or self.backend.dense_attention)
        return self.finish(x)[1]
