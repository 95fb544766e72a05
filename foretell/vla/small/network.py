"""A small policy as it is trained. `policy.py` runs the same weights on the shared decoder."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from foretell.vla.actions import BINS
from foretell.vla.small.senses import Senses
from foretell.vla.small.shape import EPS, HEAD_SIZE, THETA, Shape

_WAVES = 3


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width = shape.width
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = (
            nn.Linear(width, 2 * shape.inner, bias=False),
            nn.Linear(shape.inner, width, bias=False),
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        qkv = self.qkv(_norm(x)).unflatten(2, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        q, k = qkv[:2] * cos + qkv[:2].roll(HEAD_SIZE // 2, -1) * sin
        attended = functional.scaled_dot_product_attention(q, k, qkv[2], is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.up(_norm(x)).chunk(2, -1)
        result: Tensor = x + self.down(functional.silu(gate) * up)
        return result


class Network(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.senses = Senses(shape)
        self.bins = nn.Linear(_WAVES, shape.width, bias=False)
        self.slots = nn.Parameter(torch.randn(shape.horizon * len(shape.low), shape.width))
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.head = nn.Linear(shape.width, BINS, bias=False)

    def embeddings(self) -> Tensor:
        """[BINS, width]. Near bins are near vectors, so a guess that is a bin off changes little after it."""
        angles = torch.linspace(0, torch.pi, BINS)[:, None] * torch.arange(1, _WAVES + 1)
        embeddings: Tensor = self.bins((angles.cos() / torch.arange(1, _WAVES + 1)).to(self.slots.device))
        return embeddings

    def forward(self, prompt: Tensor, tokens: Tensor) -> Tensor:
        """[batch, tokens, BINS]: the logits of each of `tokens`, given those before it."""
        x = torch.cat([prompt, self.embeddings()[tokens[:, :-1]] + self.slots[:-1]], 1)
        angles = torch.outer(torch.arange(x.shape[1]), THETA ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE))
        cos, sin = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)
        kind = (
            torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
        )
        for block in self.blocks:
            x = block(x, cos.to(x.device, kind), sin.to(x.device, kind))
        logits: Tensor = self.head(_norm(x[:, -tokens.shape[1] :]))
        return logits.float()

    def matrices(self) -> list[Tensor]:
        """Those that suit Muon."""
        convolutions = [p for p in self.senses.convolutions.parameters() if p.dim() > 1]
        return [*self.blocks.parameters(), *convolutions, self.senses.project.weight]


def _norm(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=EPS)
