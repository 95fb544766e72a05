"""The fast decoder with trainable layers, and its loss."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from foretell.asr.hybrid.examples import NONE, Batch, Choices
from foretell.asr.hybrid.network import BEFORE, POOLS, SPAN, Network, Shape, Words, layer_shapes
from foretell.kernels import Linear, Norm

_COMMON, _SAMPLED = 768, 768  # first tokens in each step's softmax, besides the batch's own
_ONSET_SPREAD, _JITTER = 0.9, 0.7  # in steps
_DROPOUT = 0.1
_IMITATION = 6.0  # the weight of matching Whisper's own last state, which teaches more than its token does


class _Layer(nn.Linear):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape.inputs, shape.outputs)
        self._shape = shape

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = super().forward(functional.layer_norm(x, x.shape[1:]) if self._shape.norm else x)
        y = functional.gelu(y) if self._shape.gelu else y
        return y if residual is None else y + residual


def _drop(x: Tensor) -> Tensor:
    """Dropout from a few masks that the words share: on a CPU, drawing one for each costs a layer's time."""
    masks = (torch.rand(8, x.shape[1], device=x.device) > _DROPOUT) / (1 - _DROPOUT)
    return x * masks[torch.randint(len(masks), (len(x),))]


class Student(nn.Module):
    def __init__(self, embeddings: Tensor, norm: Norm, choices: Choices) -> None:
        """`embeddings` and `norm` are Whisper's own last layer, which stays frozen."""
        super().__init__()
        width, self._choices = embeddings.shape[1], choices
        shapes = layer_shapes(width, len(choices.marks))
        self.layers = nn.ModuleDict({name: _Layer(shape) for name, shape in shapes.items()})
        # The pools start on the word's beginning, its whole, its end and what follows it.
        offset, to_end = torch.arange(SPAN) - BEFORE, torch.arange(-SPAN, SPAN)
        inside, before_end = (offset.clamp_max(0) * 1.0, -to_end.clamp_min(0) * 1.0)
        places = [
            (-((offset - 1.5) ** 2) / 6, before_end / 2),
            (inside, before_end),
            (inside / 2, -((to_end + 1.5) ** 2) / 10),
            (offset * 0.0, -((to_end - 2.0) ** 2) / 20),
        ]
        assert len(places) == POOLS
        self.places = nn.Parameter(torch.stack([torch.cat(p) for p in places], dim=1).clamp_min(-8) / 8)
        self.first_bias = nn.Parameter(torch.zeros(len(choices.firsts)))
        self.second_bias = nn.Parameter(torch.zeros(len(choices.seconds)))
        self.firsts: Tensor
        self.seconds: Tensor
        for name, tokens in (("firsts", choices.firsts), ("seconds", choices.seconds)):
            self.register_buffer(name, embeddings[tokens].float() * norm.weight, persistent=False)

    @property
    def network(self) -> Network:
        layers = cast(dict[str, Linear], dict(self.layers))
        return Network(layers, self.places * 8, _drop) if self.training else Network(layers, self.places * 8)

    def export(self) -> dict[str, Tensor]:
        """The tensors that `FastDecoder` reads."""
        tensors = {f"layers.{name}": tensor for name, tensor in self.layers.state_dict().items()}
        tensors |= {
            name: torch.tensor(tokens, dtype=torch.int32) for name, tokens in vars(self._choices).items()
        }
        places = self.network.places
        return tensors | {"places": places, "firsts_bias": self.first_bias, "seconds_bias": self.second_bias}

    def forward(self, batch: Batch) -> tuple[Tensor, Words]:
        network = self.network
        scores = network.scan(batch.steps)
        noise = torch.randn(len(batch.onsets) + 1, device=scores.device) * (_JITTER if self.training else 0)
        onsets, ends = (batch.onsets + noise[:-1]).round().long(), (batch.ends + noise[1:]).round().long()
        return scores[:, 0], network.name(batch.steps, scores, onsets, ends)

    def loss(self, batch: Batch) -> Tensor:
        onset_logits, words = self(batch)
        first, second, mark, more = batch.targets.unbind(1)
        steps = torch.arange(len(onset_logits), device=first.device)
        distances = (steps[:, None] - batch.onsets).abs().amin(1)
        nearness = torch.exp(-((distances / _ONSET_SPREAD) ** 2) / 2)
        known = second != NONE
        sums = (
            functional.binary_cross_entropy_with_logits(onset_logits, nearness, reduction="sum"),
            self._first_loss(words.first[first != NONE], first[first != NONE]),
            _IMITATION * (words.first - batch.hidden).square().mean(1).sum(),
            functional.cross_entropy(
                functional.linear(words.second[known], self.seconds, self.second_bias),
                second[known],
                reduction="sum",
            ),
            functional.cross_entropy(words.marks, mark, ignore_index=NONE, reduction="sum"),
            functional.binary_cross_entropy_with_logits(words.more, more.float(), reduction="sum"),
        )
        return torch.stack(sums).sum() / len(first)

    def _first_loss(self, vectors: Tensor, targets: Tensor) -> Tensor:
        """A softmax over the common tokens, the batch's own and a sample that stands for the rest."""
        weights = torch.zeros(len(self.firsts), device=vectors.device)
        share = min(_SAMPLED / len(weights), 1)
        weights[torch.rand_like(weights) < share] = 1 / share
        weights[:_COMMON] = weights[targets] = 1
        rows = weights.nonzero()[:, 0]
        logits = functional.linear(vectors, self.firsts[rows], self.first_bias[rows] + weights[rows].log())
        return functional.cross_entropy(logits, torch.searchsorted(rows, targets), reduction="sum")
