"""The fast decoder with trainable layers, and its loss."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from foretell.asr.hybrid.network import BEFORE, SPAN, Names, Network, Shape, find_onsets, layer_shapes
from foretell.kernels import Linear, Norm
from foretell.training.asr.hybrid_examples import NONE, Batch, Choices

_COMMON, _SAMPLED = 768, 768  # tokens in each step's softmax, besides the batch's own
_ONSET_SPREAD, _NEAR = 0.9, 3.0  # in steps
_DROPOUT = 0.1
_IMITATION = 6.0  # the weight of matching Whisper's own last state, which teaches more than its token does
_PLACE_SCALE = 8.0  # these are logits, and must move faster than weights


class _Layer(nn.Linear):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape.inputs, shape.outputs)
        self._shape = shape

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = super().forward(functional.layer_norm(x, x.shape[1:]) if self._shape.norm else x)
        y = functional.gelu(y) if self._shape.gelu else y
        return y if residual is None else y + residual


def _drop(x: Tensor) -> Tensor:
    """Dropout from a few masks that the rows share: on a CPU, drawing one for each costs a layer's time."""
    masks = (torch.rand(8, x.shape[1], device=x.device) > _DROPOUT) / (1 - _DROPOUT)
    return x * masks[torch.randint(len(masks), (len(x),))]


class Student(nn.Module):
    def __init__(self, embeddings: Tensor, norm: Norm, choices: Choices) -> None:
        """`embeddings` and `norm` are Whisper's own last layer, which stays frozen."""
        super().__init__()
        self._choices = choices
        shapes = layer_shapes(embeddings.shape[1], len(choices.joined), len(choices.marks))
        self.layers = nn.ModuleDict({name: _Layer(shape) for name, shape in shapes.items()})
        nn.init.constant_(cast(Tensor, self.layers["scores"].bias), -2.0)  # few onsets, until it knows them
        # The pools start on the piece's beginning, its whole, its end and what follows it.
        offset, to_end = torch.arange(SPAN) - float(BEFORE), torch.arange(-SPAN, SPAN).float()
        inside, before_end = offset.clamp_max(0), -to_end.clamp_min(0)
        pools = [
            (-((offset - 1.5) ** 2) / 6, before_end / 2),
            (inside, before_end),
            (inside / 2, -((to_end + 1.5) ** 2) / 10),
            (0 * offset, -((to_end - 2) ** 2) / 20),
        ]
        self.places = nn.Parameter(torch.stack([*map(torch.cat, pools)], dim=1).clamp_min(-8) / _PLACE_SCALE)
        self.bias = nn.Parameter(torch.zeros(len(choices.spoken)))
        self.embeddings: Tensor
        self.register_buffer("embeddings", embeddings[choices.spoken].float() * norm.weight, persistent=False)

    def export(self) -> dict[str, Tensor]:
        """The tensors that `FastDecoder` reads."""
        tensors = {f"layers.{name}": tensor for name, tensor in self.layers.state_dict().items()}
        tensors |= {
            name: torch.tensor(tokens, dtype=torch.int32) for name, tokens in vars(self._choices).items()
        }
        return tensors | {"places": self.places * _PLACE_SCALE, "bias": self.bias}

    def forward(self, batch: Batch) -> tuple[Tensor, Names, Tensor]:
        """The onsets' logits, the slots' names, and each slot's piece or `NONE`.

        The slots are those that it missed and those it finds itself, so that it learns the false ones.
        """
        parts = (
            cast(dict[str, Linear], dict(self.layers)),
            self.places * _PLACE_SCALE,
            len(self._choices.joined),
        )
        network = Network(*parts, _drop) if self.training else Network(*parts)
        scores = network.scan(batch.steps)
        found = find_onsets(scores[:, 0].detach())
        distances = (found[:, None] - batch.onsets).abs()
        nearest, pieces = distances.argmin(0), torch.arange(len(batch.onsets), device=found.device)
        matched = (distances.argmin(1)[nearest] == pieces) & (distances.amin(0) <= _NEAR)
        owners = torch.full_like(found, NONE).index_put((nearest[matched],), pieces[matched])
        onsets, order = torch.cat([found, batch.onsets[~matched].round().long()]).sort(stable=True)
        return (
            scores[:, 0],
            network.name(batch.steps, scores, onsets),
            torch.cat([owners, pieces[~matched]])[order],
        )

    def loss(self, batch: Batch) -> Tensor:
        onset_logits, names, owners = self(batch)
        real = owners != NONE
        vectors, (spoken, joined, marks) = names.vectors[real], batch.targets[owners[real]].unbind(1)
        steps = torch.arange(len(onset_logits), device=real.device)
        nearness = torch.exp(-(((steps[:, None] - batch.onsets).abs().amin(1) / _ONSET_SPREAD) ** 2) / 2)
        sums = (
            functional.binary_cross_entropy_with_logits(onset_logits, nearness, reduction="sum"),
            functional.binary_cross_entropy_with_logits(names.real, real.float(), reduction="sum"),
            self._spoken_loss(vectors[spoken != NONE], spoken[spoken != NONE]),
            _IMITATION * (vectors - batch.hidden[owners[real]]).square().mean(1).sum(),
            functional.cross_entropy(names.joined[real], joined, ignore_index=NONE, reduction="sum"),
            functional.cross_entropy(names.marks[real], marks, ignore_index=NONE, reduction="sum"),
        )
        return torch.stack(sums).sum() / len(spoken)

    def _spoken_loss(self, vectors: Tensor, targets: Tensor) -> Tensor:
        """A softmax over the common tokens, the batch's own and a sample that stands for the rest."""
        weights = torch.zeros(len(self.embeddings), device=vectors.device)
        share = min(_SAMPLED / len(weights), 1)
        weights[torch.rand_like(weights) < share] = 1 / share
        weights[:_COMMON] = weights[targets] = 1
        rows = weights.nonzero()[:, 0]
        logits = functional.linear(vectors, self.embeddings[rows], self.bias[rows] + weights[rows].log())
        return functional.cross_entropy(logits, torch.searchsorted(rows, targets), reduction="sum")
