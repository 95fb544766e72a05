"""Self-distillation that makes a frozen CTC model's blockwise output match its output on a whole utterance.

The trained parts are the prefix keys and values that every window attends to, and a small adapter before each
layer. The teacher is the same model on the same audio with the future in view, so no transcript is needed.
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
from foretell.kernels import Activation, Backend, Linear, Norm, Rounding
from foretell.kernels.torch.linear import UnfusedLinear
from foretell.models.checkpoint import Checkpoint
from foretell.models.wav2vec2 import Adapters, BlockConfig, EncoderLayer, Wav2Vec2

_STUDENT_FRAMES, _TEACHER_FRAMES = 224, 288  # of each step's recording
_RANK = 24
_PREFIX_SCALE = 10.0  # keys and values are larger than weights, and must move faster


class _FrozenLinear(torch.autograd.Function):
    """A frozen layer whose backward pass is its transposed layer, so that int8 speeds up both passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, linear: Linear, transposed: Linear) -> Tensor:
        ctx.transposed = transposed
        return linear(x.contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transposed(grad.contiguous()), None, None


class _DifferentiableBackend(Backend):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend.device, backend.precision, backend.threads)
        self._backend = backend

    def linear(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        norm: Norm | None = None,
        activation: Activation | None = None,
        rounding: Rounding | None = None,
    ) -> Linear:
        layers = self._backend.linear(weight, bias), self._backend.linear(weight.T.contiguous())
        apply: Callable[..., Tensor] = _FrozenLinear.apply
        norm = norm and norm.to(self.device, self.dtype)
        return UnfusedLinear(lambda x: apply(x, *layers), norm, activation)


class AdapterTrainer(nn.Module):
    def __init__(self, checkpoint: Checkpoint, model: Wav2Vec2, blocks: BlockConfig, prefix: Tensor) -> None:
        super().__init__()
        self._model, self._blocks, config = model, blocks, model.config
        depth, width = config.num_layers, config.hidden_size
        backend, name = _DifferentiableBackend(model.backend), f"{config.prefix}encoder.layers"
        self._layers = [EncoderLayer(checkpoint, config, backend, f"{name}.{i}") for i in range(depth)]
        self.company = nn.Parameter(prefix.float() / _PREFIX_SCALE)  # its name in the file
        self.down = nn.Parameter(torch.randn(depth, _RANK, width) / width**0.5)
        ramp = torch.linspace(-1, 1, blocks.window)[:, None]
        self.places = nn.Parameter(ramp * torch.randn(depth, 1, _RANK))  # position embeddings
        self.up = nn.Parameter(torch.zeros(depth, _RANK, width))
        self.to(model.backend.device)

    def export(self) -> tuple[Tensor, Adapters]:
        """The prefix keys and values, and the adapters, as inference takes them."""
        tensors = self.company * _PREFIX_SCALE, self.down, self.places, self.up / 4
        prefix_kv, *adapters = map(self._model.backend.place, tensors)
        return prefix_kv, Adapters(*adapters)

    def loss(self, samples: np.ndarray) -> Tensor:
        """`samples` begin an utterance. Its windows run at once, each masked to what it would see live."""
        model, blocks, config = self._model, self._blocks, self._model.config
        if config.num_frames(len(samples)) <= blocks.window:
            raise InputError("it is no longer than one block and its look-ahead")
        with torch.no_grad():
            length = _TEACHER_FRAMES * config.hop_length + config.receptive_field
            features = self._streamed_features(samples[:length])
            x, teacher = model.embed(features, 0), []
            for layer in model.layers:
                teacher.append(x := layer(x, model.backend.dense_attention))
            starts = range(0, min(len(features), _STUDENT_FRAMES) - blocks.window + 1, blocks.size)
            x = torch.cat([model.embed(features[: start + blocks.window], start) for start in starts])

        rows = torch.arange(len(x), device=x.device)
        window, in_block = rows // blocks.window, rows % blocks.window < blocks.size
        age = window[:, None] - window  # [queries, keys], in windows
        mask = (age == 0) | (in_block & (age > 0) & (age <= blocks.behind // blocks.size))
        prefix_kv, adapters = self.export()
        mask = functional.pad(mask, (0, prefix_kv.shape[3]), value=True)
        frames, losses = len(starts) * blocks.size, []
        for index, layer in enumerate(self._layers):
            x = adapters(index, x.view(len(starts), blocks.window, -1)).flatten(0, 1)
            x = layer(x, partial(_attend, prefix_kv[index], mask))
            target = teacher[index][:frames].float()
            losses.append((x[in_block] - target).square().sum() / (target - target.mean(0)).square().sum())
        outputs = x[in_block], teacher[-1][:frames]
        log_q, log_p = (model.ctc_head(y)[1].div(2).log_softmax(1) for y in outputs)  # at temperature 2
        divergence = functional.kl_div(log_q, log_p, reduction="batchmean", log_target=True)
        return torch.stack(losses).mean() + divergence

    def _streamed_features(self, samples: np.ndarray) -> Tensor:
        """The convolutional features, normalized by running statistics as they are in a stream."""
        encoder, config, blocks = self._model.feature_encoder, self._model.config, self._blocks
        frames, hop = config.num_frames(len(samples)), config.hop_length
        edges = [0, *range(blocks.window, frames, blocks.size), frames]
        chunks = [samples[a * hop : (b - 1) * hop + config.receptive_field] for a, b in pairwise(edges)]
        return torch.cat([*map(encoder, chunks, accumulate(map(encoder.input_stats, chunks)))])


def _attend(prefix_kv: Tensor, mask: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """`q`, `k` and `v` are [rows, heads, size], and `prefix_kv` is [2, heads, prefix rows, size]."""
    k, v = (torch.cat([x.transpose(0, 1), prefix], 1) for x, prefix in zip((k, v), prefix_kv, strict=True))
    out = functional.scaled_dot_product_attention(q.transpose(0, 1)[None], k[None], v[None], mask)[0]
    return out.transpose(0, 1).flatten(1)
