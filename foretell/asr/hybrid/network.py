"""The fast decoder: it finds where tokens start, pools the encoder's output for each, and names all at once.

A token is named by a vector that is scored against Whisper's own output embeddings. So it needs no lexicon,
can name a token that it never saw in training, and runs the wide layers once a token, not once a frame.

Training and inference share this forward pass. They differ in their layers: torch's, or a back end's.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from foretell.kernels import Linear

STRIDE = 2
"""Encoder positions in one step of 40 ms."""

POOLS, BEFORE, SPAN = 4, 4, 32
"""A slot is pooled in several ways, over `SPAN` steps that begin `BEFORE` its onset."""

_NARROW, _WIDE, _TAPS = 128, 512, 5
_ONSET = -1.7  # the least logit of a peak that opens a slot; naming weeds out the false ones


class Shape(NamedTuple):
    inputs: int
    outputs: int
    gelu: bool = False
    norm: bool = False


def layer_shapes(width: int, joined: int, marks: int) -> dict[str, Shape]:
    """For an encoder of this width, and this many silent tokens of each kind."""
    return {
        "step": Shape(width, _NARROW, gelu=True),
        "near": Shape(_TAPS * _NARROW, _NARROW, gelu=True),
        "far": Shape(_TAPS * _NARROW, _NARROW, gelu=True),
        "scores": Shape(_NARROW, 1 + POOLS),
        "slot": Shape(POOLS * width, _WIDE),
        "context_up": Shape(3 * _WIDE, _WIDE // 2, gelu=True, norm=True),
        "context_down": Shape(_WIDE // 2, _WIDE),
        "up": Shape(_WIDE, 2 * _WIDE, gelu=True, norm=True),
        "down": Shape(2 * _WIDE, _WIDE),
        "out": Shape(_WIDE, width + 3 + joined + marks, norm=True),
    }


class Names(NamedTuple):
    vectors: Tensor
    """[slots, width]"""
    real: Tensor
    """[slots]: the logit of there being a token here."""
    joined: Tensor
    """[slots, 1 + joined]: logits of nothing being joined to it, and of each thing."""
    marks: Tensor
    """[slots, 1 + marks]: likewise for punctuation."""


@dataclass(frozen=True)
class Network:
    layers: Mapping[str, Linear]
    places: Tensor
    """[3 * SPAN, POOLS]: each pool's liking for a step, by its distance from this onset and from the next."""
    joined: int
    drop: Callable[[Tensor], Tensor] = field(default_factory=torch.nn.Identity)

    def scan(self, steps: Tensor) -> Tensor:
        """[steps, width] to [steps, 1 + POOLS]: the logit of an onset, then each pool's liking."""
        x = self.layers["step"](steps)
        x = self.layers["near"](_around(x, _TAPS), x)
        x = self.layers["far"](_around(x, _TAPS), x)
        return self.layers["scores"](x)

    def name(self, steps: Tensor, scores: Tensor, onsets: Tensor) -> Names:
        layers, width = self.layers, steps.shape[1]
        rows = onsets[:, None] + torch.arange(-BEFORE, SPAN - BEFORE, device=steps.device)  # [slots, SPAN]
        ends = functional.pad(onsets[1:], (0, 1), value=len(steps))
        to_end = (rows - ends[:, None]).clamp_(-SPAN, SPAN - 1).add_(2 * SPAN)
        rows = rows.clamp_(0, len(steps) - 1)
        liking = functional.embedding(rows, scores[:, 1:]) + functional.embedding(to_end, self.places)
        weights = (liking + self.places[:SPAN]).transpose(1, 2).softmax(2)  # [slots, POOLS, SPAN]
        x = layers["slot"](self.drop((weights @ functional.embedding(rows, steps)).flatten(1)))
        x = layers["context_down"](self.drop(layers["context_up"](_around(x, 3))), x)
        x = layers["down"](self.drop(layers["up"](x)), x)
        y, split = layers["out"](x), width + 2 + self.joined
        return Names(y[:, :width], y[:, width], y[:, width + 1 : split], y[:, split:])


def find_onsets(logits: Tensor) -> Tensor:
    """The peaks, and the first step: Whisper's alignment starts the first token with the audio."""
    padded = functional.pad(logits, (1, 1), value=-torch.inf)
    padded[1] = torch.inf
    middle = padded[1:-1]
    return ((middle > padded[:-2]) & (middle >= padded[2:]) & (middle > _ONSET)).nonzero()[:, 0]


def to_steps(positions: Tensor) -> Tensor:
    """The encoder's output, normalised without gain or bias, in steps."""
    return torch.unflatten(positions[: len(positions) // STRIDE * STRIDE], 0, (-1, STRIDE)).mean(1)


def _around(x: Tensor, taps: int) -> Tensor:
    """Each row beside its neighbours, so that a linear layer is a convolution."""
    padded = functional.pad(x, (0, 0, taps // 2, taps // 2))
    if x.requires_grad:  # the gradient of overlapping views is slow
        return torch.cat([padded[tap : tap + len(x)] for tap in range(taps)], dim=1)
    return padded.as_strided((len(x), taps * x.shape[1]), (x.shape[1], 1))
