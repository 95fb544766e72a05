"""The fast decoder's network, which predicts all of an utterance's tokens at once.

It finds the frames at which tokens start, and pools the encoder's output around each into a *slot*. For each
slot it predicts an embedding, which is scored against Whisper's own output embeddings. So it needs no
lexicon, can predict a token that it never saw in training, and runs its wide layers only once a token.

Training and inference share this forward pass, with torch's layers and a backend's respectively.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from foretell.kernels import Linear

STRIDE = 2
"""Encoder positions in one of this network's frames, which last 40 ms."""

POOLS, BEFORE, SPAN = 4, 4, 32
"""A slot has `POOLS` attention pools, over `SPAN` frames that begin `BEFORE` its onset."""

_FRAME_WIDTH, _SLOT_WIDTH, _KERNEL = 128, 512, 5
_ONSET_THRESHOLD = -1.7  # a logit; it is low because each slot's presence score removes false onsets


class LayerShape(NamedTuple):
    inputs: int
    outputs: int
    gelu: bool = False
    norm: bool = False


def layer_shapes(width: int, joined: int, marks: int) -> dict[str, LayerShape]:
    """By their names in the weight file. `joined` and `marks` count the two kinds of unspoken token."""
    return {
        "step": LayerShape(width, _FRAME_WIDTH, gelu=True),
        "near": LayerShape(_KERNEL * _FRAME_WIDTH, _FRAME_WIDTH, gelu=True),
        "far": LayerShape(_KERNEL * _FRAME_WIDTH, _FRAME_WIDTH, gelu=True),
        "scores": LayerShape(_FRAME_WIDTH, 1 + POOLS),
        "slot": LayerShape(POOLS * width, _SLOT_WIDTH),
        "context_up": LayerShape(3 * _SLOT_WIDTH, _SLOT_WIDTH // 2, gelu=True, norm=True),
        "context_down": LayerShape(_SLOT_WIDTH // 2, _SLOT_WIDTH),
        "up": LayerShape(_SLOT_WIDTH, 2 * _SLOT_WIDTH, gelu=True, norm=True),
        "down": LayerShape(2 * _SLOT_WIDTH, _SLOT_WIDTH),
        "out": LayerShape(_SLOT_WIDTH, width + 3 + joined + marks, norm=True),
    }


class SlotOutputs(NamedTuple):
    embeddings: Tensor
    """[slots, width]: of the spoken token."""
    presence: Tensor
    """[slots]: the logit of there being a token here."""
    joined: Tensor
    """[slots, 1 + joined]: logits for no joined token after it, and for each one."""
    marks: Tensor
    """[slots, 1 + marks]: likewise for punctuation."""


@dataclass(frozen=True)
class Network:
    layers: Mapping[str, Linear]
    position_bias: Tensor
    """[3 * SPAN, POOLS]: added to a pool's score by the distance from this onset, then from the next."""
    joined: int
    dropout: Callable[[Tensor], Tensor] = field(default_factory=torch.nn.Identity)

    def score_frames(self, frames: Tensor) -> Tensor:
        """[frames, width] to [frames, 1 + POOLS]: the logit of an onset, then each pool's attention score."""
        x = self.layers["step"](frames)
        x = self.layers["near"](_unfold(x, _KERNEL), x)
        x = self.layers["far"](_unfold(x, _KERNEL), x)
        return self.layers["scores"](x)

    def predict_slots(self, frames: Tensor, scores: Tensor, onsets: Tensor) -> SlotOutputs:
        layers, width, bias = self.layers, frames.shape[1], self.position_bias
        rows = onsets[:, None] + torch.arange(-BEFORE, SPAN - BEFORE, device=frames.device)  # [slots, SPAN]
        ends = functional.pad(onsets[1:], (0, 1), value=len(frames))
        to_end = (rows - ends[:, None]).clamp_(-SPAN, SPAN - 1).add_(2 * SPAN)
        rows = rows.clamp_(0, len(frames) - 1)
        logits = functional.embedding(rows, scores[:, 1:]) + functional.embedding(to_end, bias)
        weights = (logits + bias[:SPAN]).transpose(1, 2).softmax(2)  # [slots, POOLS, SPAN]
        x = layers["slot"](self.dropout((weights @ functional.embedding(rows, frames)).flatten(1)))
        x = layers["context_down"](self.dropout(layers["context_up"](_unfold(x, 3))), x)
        x = layers["down"](self.dropout(layers["up"](x)), x)
        y, split = layers["out"](x), width + 2 + self.joined
        return SlotOutputs(y[:, :width], y[:, width], y[:, width + 1 : split], y[:, split:])


def find_onsets(logits: Tensor) -> Tensor:
    """The frames at which the logits peak, and frame 0, where Whisper's alignment starts the first token."""
    padded = functional.pad(logits, (1, 1), value=-torch.inf)
    padded[1] = torch.inf
    middle = padded[1:-1]
    return ((middle > padded[:-2]) & (middle >= padded[2:]) & (middle > _ONSET_THRESHOLD)).nonzero()[:, 0]


def downsample(encoded: Tensor) -> Tensor:
    """The encoder's output, normalised without gain or bias, averaged into [frames, width]."""
    return torch.unflatten(encoded[: len(encoded) // STRIDE * STRIDE], 0, (-1, STRIDE)).mean(1)


def _unfold(x: Tensor, kernel: int) -> Tensor:
    """Each row beside its neighbours, so that a linear layer acts as a convolution."""
    padded = functional.pad(x, (0, 0, kernel // 2, kernel // 2))
    if x.requires_grad:  # the gradient of overlapping views is slow
        return torch.cat([padded[tap : tap + len(x)] for tap in range(kernel)], dim=1)
    return padded.as_strided((len(x), kernel * x.shape[1]), (x.shape[1], 1))
