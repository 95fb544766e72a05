"""Teaching a frozen model to hear in blocks what it hears in a whole utterance.

The trained parts are the keys and values that every window attends to, and a small adapter before each layer.
The teacher is the same model on the same audio with the future in view, so no transcript is needed.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from foretell.api.errors import InputError
from foretell.kernels import Activation, Backend, Linear, Norm
from foretell.kernels.torch.linear import UnfusedLinear
from foretell.models.checkpoint import Checkpoint
from foretell.models.wav2vec2 import Adapters, BlockConfig, EncoderLayer, Wav2Vec2

FRAMES, FUTURE = 224, 64
"""A step streams this many frames, and its teacher hears this many more."""

_RANK = 24
_COMPANY_SCALE = 10.0  # keys and values are larger than weights, and must move faster


class _Frozen(torch.autograd.Function):
    """A layer whose gradient is another layer, so that int8 speeds up both directions."""

    @staticmethod
    def forward(context: Any, x: Tensor, forth: Linear, back: Linear) -> Tensor:
        context.back = back
        return forth(x.contiguous())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.back(gradient.contiguous()), None, None


class _Differentiable(Backend):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend.device, backend.precision, backend.threads)
        self._backend = backend

    def linear(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        norm: Norm | None = None,
        activation: Activation | None = None,
    ) -> Linear:
        forth, back = self._backend.linear(weight, bias), self._backend.linear(weight.T.contiguous())
        apply: Callable[..., Tensor] = _Frozen.apply
        return UnfusedLinear(
            lambda x: apply(x, forth, back), norm and norm.to(self.device, self.dtype), activation
        )


class Tuner(nn.Module):
    def __init__(self, checkpoint: Checkpoint, model: Wav2Vec2, blocks: BlockConfig, company: Tensor) -> None:
        super().__init__()
        self._model, self._blocks, config = model, blocks, model.config
        backend, name = _Differentiable(model.backend), f"{config.prefix}encoder.layers"
        self._layers = [
            EncoderLayer(checkpoint, config, backend, f"{name}.{i}") for i in range(config.num_layers)
        ]
        self.company = nn.Parameter(company.float() / _COMPANY_SCALE)
        self.down = nn.Parameter(
            torch.randn(config.num_layers, _RANK, config.hidden_size) / config.hidden_size**0.5
        )
        self.places = nn.Parameter(
            torch.linspace(-1, 1, blocks.window)[:, None] * torch.randn(config.num_layers, 1, _RANK)
        )
        self.up = nn.Parameter(torch.zeros(config.num_layers, _RANK, config.hidden_size))
        self.to(model.backend.device)

    def export(self) -> tuple[Tensor, Adapters]:
        place = self._model.backend.place
        return place(self.company * _COMPANY_SCALE), Adapters(
            place(self.down), place(self.places), place(self.up / 4)
        )

    def loss(self, samples: np.ndarray) -> Tensor:
        """`samples` begin an utterance. All of its windows run at once, each masked to its own view."""
        model, blocks, config = self._model, self._blocks, self._model.config
        if config.num_frames(len(samples)) <= blocks.window:
            raise InputError("it is no longer than one block and its look-ahead")
        with torch.no_grad():
            features = self._features(
                samples[: (FRAMES + FUTURE) * config.hop_length + config.receptive_field]
            )
            x, wanted = model.embed(features, 0), []
            for layer in model.layers:
                wanted.append(x := layer(x, model.backend.dense_attention))
            starts = range(0, min(len(features), FRAMES) - blocks.window + 1, blocks.size)
            x = torch.cat([model.embed(features[: start + blocks.window], start) for start in starts])

        place = torch.arange(len(x), device=x.device) % blocks.window
        window = torch.arange(len(x), device=x.device) // blocks.window
        in_block, back = place < blocks.size, window[:, None] - window
        seen = (back == 0) | (in_block & (back > 0) & (back <= blocks.behind // blocks.size))
        company, adapters = self.export()
        seen = functional.pad(seen, (0, company.shape[3]), value=True)
        frames, losses = len(starts) * blocks.size, []
        for index, layer in enumerate(self._layers):
            x = adapters(index, x.view(len(starts), blocks.window, -1)).flatten(0, 1)
            x = layer(x, partial(_attend, company[index], seen))
            target = wanted[index][:frames].float()
            losses.append((x[in_block] - target).square().sum() / (target - target.mean(0)).square().sum())
        ours, theirs = (
            model.ctc_head(y)[1].div(2).log_softmax(1) for y in (x[in_block], wanted[-1][:frames])
        )
        return torch.stack(losses).mean() + functional.kl_div(
            ours, theirs, reduction="batchmean", log_target=True
        )

    def _features(self, samples: np.ndarray) -> Tensor:
        """With the running level, as a stream has them."""
        front, config, blocks = self._model.feature_encoder, self._model.config, self._blocks
        ends = [
            0,
            *range(blocks.window, config.num_frames(len(samples)), blocks.size),
            config.num_frames(len(samples)),
        ]
        pieces = [
            samples[a * config.hop_length : (b - 1) * config.hop_length + config.receptive_field]
            for a, b in pairwise(ends)
        ]
        return torch.cat([*map(front, pieces, accumulate(map(front.input_stats, pieces)))])


def _attend(company: Tensor, seen: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    k, v = (
        torch.cat([x.transpose(0, 1), more], dim=1)[None] for x, more in zip((k, v), company, strict=True)
    )
    return (
        functional.scaled_dot_product_attention(q.transpose(0, 1)[None], k, v, seen)[0]
        .transpose(0, 1)
        .flatten(1)
    )
