"""wav2vec2 in blocks, at a constant cost for each second of audio.

A window is a block and its look-ahead. Each frame passes through the convolutions once. In the transformer a
window attends to itself and to the kept keys and values of earlier blocks, so only the look-ahead is computed
again, and the left context costs no matmul.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm

from foretell.kernels import TreeBatch
from foretell.models.wav2vec2.encoder import Wav2Vec2
from foretell.models.wav2vec2.front import Level


@dataclass(frozen=True)
class Blocks:
    """In frames."""

    size: int
    ahead: int
    behind: int
    """A multiple of `size`."""

    @property
    def window(self) -> int:
        return self.size + self.ahead


class Window(NamedTuple):
    hidden: Tensor
    """[frames, width]"""
    logits: Tensor
    """fp32 [frames, labels]"""
    size: int
    """Leading frames that are the block. The rest are look-ahead, and come again in the next window."""


class Adapters(NamedTuple):
    """A trained bottleneck beside each layer's input, which knows each frame's place in its window."""

    down: Tensor
    """[layers, rank, width]"""
    places: Tensor
    """[layers, window, rank]"""
    up: Tensor
    """[layers, rank, width]"""

    def __call__(self, layer: int, x: Tensor) -> Tensor:
        """For [..., frames, width]."""
        inner = layer_norm(x, x.shape[-1:]) @ self.down[layer].T + self.places[layer, : x.shape[-2]]
        return x + gelu(inner) @ self.up[layer]


def remember(model: Wav2Vec2, samples: np.ndarray, every: int) -> Tensor:
    """[layers, 2, heads, frames / every, size]: some of a whole utterance's keys and values."""
    kept = []

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        kept.append(torch.stack([k[::every], v[::every]]).transpose(1, 2))
        return model.backend.dense_attention(q, k, v)

    for _ in model.whole(samples, attend):
        pass
    return torch.stack(kept).to(model.backend.cache_dtype)


class BlockEncoder:
    """One utterance's state."""

    def __init__(
        self, model: Wav2Vec2, blocks: Blocks, company: Tensor, adapters: Adapters | None = None
    ) -> None:
        """Every window also attends to `company`, from `remember`."""
        self._model, self._blocks, self._adapters = model, blocks, adapters
        config, backend = model.config, model.backend
        # The window's rows, the company's, and a ring of earlier ones: attention has no positions.
        self._ring = blocks.window + company.shape[3]
        self._cache = company.new_empty(*company.shape[:3], self._ring + blocks.behind, company.shape[4])
        self._cache[:, :, :, blocks.window : self._ring] = company
        self._features = backend.place(torch.empty(0, config.width))
        """The last frames that have been through the front."""
        self._level: Level | None = None
        self._heard = 0
        self.done = 0
        """Frames in the blocks so far."""

    def step(self, samples: np.ndarray, ended: bool) -> Window | None:
        """The next window of `samples`, which start with the utterance, or None if it needs more of them."""
        model, blocks, config = self._model, self._blocks, self._model.config
        end = min(config.frames(len(samples)), self.done + blocks.window)
        length = end - self.done
        if length < (1 if ended else blocks.window):
            return None
        if end > self._heard:
            fresh = samples[self._heard * config.hop : (end - 1) * config.hop + config.reach]
            level = model.front.level(fresh)
            self._level = level = level if self._level is None else self._level + level
            self._features = torch.cat([self._features, model.front(fresh, level)])
            self._features, self._heard = self._features[-length - config.position_kernel // 2 :], end

        x = model.embed(self._features, len(self._features) - length)
        first, last = blocks.window - length, self._ring + min(self.done, blocks.behind)
        batch = TreeBatch([range(-1, length - 1)], [first], [last - first], x.device)
        for index, (layer, cache) in enumerate(zip(model.layers, self._cache, strict=True)):
            x = x if self._adapters is None else self._adapters(index, x)
            x = layer(x, partial(self._attend, cache, batch))

        size = blocks.size if length == blocks.window else length  # a short window is the last
        if length == blocks.window:
            slot = self._ring + self.done % blocks.behind
            self._cache[:, :, :, slot : slot + size] = self._cache[:, :, :, :size]
        self.done += size
        return Window(*model.finish(x), size)

    def _attend(self, cache: Tensor, batch: TreeBatch, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rows = slice(batch.spans[0].kv_start, self._blocks.window)
        cache[0, :, rows], cache[1, :, rows] = k.transpose(0, 1), v.transpose(0, 1)
        return self._model.backend.cross_attention(q, cache, batch)
