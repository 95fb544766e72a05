"""Compresses visual tokens for the drafter. The target sees them all, so none of this changes an answer.

The five `GATED` operators are those of SpecVLM's elastic compressor, and `attention` is DREAM's pruning.
"""

import math
from collections.abc import Mapping
from typing import get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

from foretell.api.vision import DraftVisual

OPERATORS: tuple[DraftVisual, ...] = get_args(DraftVisual)[1:]
GATED: tuple[DraftVisual, ...] = ("prune", "pool", "convolution", "resampler", "text")

_RESAMPLER_QUERIES, _ATTENDED_SHARE = 4, 0.75


class Compressor(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.kernel = nn.Parameter(torch.full((width, 1, 3, 3), 1 / 9))
        self.queries = nn.Parameter(torch.randn(_RESAMPLER_QUERIES, width) / width**0.5)
        self.gate = nn.Linear(2 * width + 1, len(GATED))

    def forward(
        self, operator: DraftVisual, x: Tensor, tiles: Mapping[int, int], attention: Tensor
    ) -> Tensor:
        """The visual rows of a prompt's `x` [rows, width], compressed. `tiles` maps first rows to lengths."""
        if operator == "text" or not tiles:
            return x[:0]
        if operator in ("full", "attention"):
            rows = visual_rows(tiles).to(x.device)
            if operator == "attention":
                rows = rows[attention[rows].topk(math.ceil(_ATTENDED_SHARE * len(rows))).indices]
            return x[rows]
        # A tile that `keep_visual` has thinned is stretched back over a square.
        side = math.ceil(math.sqrt(max(tiles.values())))
        cells = torch.stack([first + torch.arange(side**2) * n // side**2 for first, n in tiles.items()])
        grids = x[cells.to(x.device)]  # [tiles, side * side, width]
        if operator == "resampler":
            scores = self.queries @ functional.rms_norm(grids, grids.shape[-1:]).mT
            return (scores.softmax(-1) @ grids).flatten(0, 1)
        grids = torch.unflatten(grids.mT, 2, (side, side))
        if operator == "prune":
            grids = grids[:, :, ::2, ::2]
        elif operator == "pool":
            grids = functional.avg_pool2d(grids, 2, ceil_mode=True)
        else:
            grids = functional.conv2d(grids, self.kernel, stride=3, padding=1, groups=len(self.kernel))
        return grids.flatten(2).mT.flatten(0, 1)

    def choose(self, x: Tensor, tiles: Mapping[int, int]) -> DraftVisual:
        return GATED[int(self.gate(gate_input(x, tiles)).argmax())] if tiles else "text"


def gate_input(x: Tensor, tiles: Mapping[int, int]) -> Tensor:
    """[2 * width + 1]: the prompt's last row, the mean visual row, and the log of the number of tiles."""
    both = torch.stack([x[-1], x[visual_rows(tiles).to(x.device)].mean(0)])
    return torch.cat([functional.normalize(both).flatten(), x.new_tensor([math.log(len(tiles))])])


def visual_rows(tiles: Mapping[int, int]) -> Tensor:
    return torch.tensor([first + row for first, length in tiles.items() for row in range(length)]).long()


def text_rows(tiles: Mapping[int, int], length: int) -> Tensor:
    return torch.ones(length, dtype=torch.bool).index_fill_(0, visual_rows(tiles), False).nonzero()[:, 0]
