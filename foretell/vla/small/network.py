"""A small policy as it is trained. `policy.py` runs the same weights on the shared decoder."""

import torch
from torch import Tensor, nn

from foretell.models.small_llama import Blocks, norm
from foretell.vla.actions import BINS
from foretell.vla.small.senses import Senses
from foretell.vla.small.shape import Shape

_WAVES = 3


class Network(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.senses = Senses(shape)
        self.bins = nn.Linear(_WAVES, shape.width, bias=False)
        self.slots = nn.Parameter(torch.randn(shape.horizon * len(shape.low), shape.width))
        self.blocks = Blocks(shape.width, shape.inner, shape.layers)
        self.head = nn.Linear(shape.width, BINS, bias=False)

    def embeddings(self) -> Tensor:
        """[BINS, width]. Near bins are near vectors, so a guess that is a bin off changes little after it."""
        angles = torch.linspace(0, torch.pi, BINS)[:, None] * torch.arange(1, _WAVES + 1)
        embeddings: Tensor = self.bins((angles.cos() / torch.arange(1, _WAVES + 1)).to(self.slots.device))
        return embeddings

    def forward(self, prompt: Tensor, tokens: Tensor) -> Tensor:
        """[batch, tokens, BINS]: the logits of each of `tokens`, given those before it."""
        x = torch.cat([prompt, self.embeddings()[tokens[:, :-1]] + self.slots[:-1]], 1)
        *_, x = self.blocks.outputs(x)
        logits: Tensor = self.head(norm(x[:, -tokens.shape[1] :]))
        return logits.float()

    def matrices(self) -> list[Tensor]:
        """Those that suit Muon."""
        convolutions = [p for p in self.senses.convolutions.parameters() if p.dim() > 1]
        return [*self.blocks.parameters(), *convolutions, self.senses.project.weight]
