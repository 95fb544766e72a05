"""From pictures, words and state to the decoder's prompt. Training and serving run this same module."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from foretell.vla.small.shape import GRID, SIDE, Shape

_PATCH, _STEM = 4, 32
_GROUPS = 8


class Senses(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width = shape.width
        self.stem = nn.Linear(3 * _PATCH**2, _STEM)
        # Convolutions cannot tell where they are, and a robot needs to know where things lie.
        self.place = nn.Linear(2, _STEM, bias=False)
        steps = ((_STEM, 64, 2), (64, 64, 1), (64, width, 2), (width, width, 2))
        self.convolutions = nn.ModuleList(nn.Conv2d(a, b, 3, stride, 1) for a, b, stride in steps)
        self.norms = nn.ModuleList(nn.GroupNorm(_GROUPS, b) for _, b, _ in steps)
        self.project = nn.Linear(width, width)
        self.cells = nn.Parameter(0.5 * torch.randn(len(shape.cameras) * GRID**2, width))
        self.words = nn.Embedding(1 + max(max(words) for words in shape.spellings.values()), width)
        self.state = nn.Sequential(
            nn.Linear(len(shape.state_mean) + 1, width), nn.GELU(), nn.Linear(width, width)
        )
        axis = torch.linspace(-1, 1, SIDE // _PATCH)
        self.coordinates: Tensor
        self.register_buffer("coordinates", torch.cartesian_prod(axis, axis), persistent=False)

    def forward(self, pixels: Tensor, words: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`pixels` is [batch, cameras, SIDE, SIDE, 3], from 0 to 255. Each result is [batch, rows, width]."""
        side = SIDE // _PATCH
        patches = (pixels / 64 - 2).view(-1, side, _PATCH, side, 3 * _PATCH).transpose(2, 3)
        x = functional.gelu(
            self.stem(patches.reshape(-1, side**2, 3 * _PATCH**2)) + self.place(self.coordinates)
        )
        x = x.view(-1, side, side, _STEM).permute(0, 3, 1, 2)
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            x = functional.relu(norm(convolution(x)))
        visual = self.project(x.permute(0, 2, 3, 1).reshape(len(pixels), len(self.cells), -1)) + self.cells
        return self.words(words), visual, 4 * self.state(state)[:, None]
