"""Whisper's encoder, over its whole window or a weighted sample of it."""

from collections.abc import Generator
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from foretell.kernels import Backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.whisper.config import WhisperConfig
from foretell.models.whisper.layers import Block

POSITIONS = 1500
"""The 30 s window, at two mel frames a position."""


@dataclass(frozen=True, eq=False)
class Window:
    """Which of the window's positions to encode."""

    frames: int
    """Mel frames that the convolutions read."""
    sources: Tensor
    """[length]: the row of the convolutions' output that each position takes."""
    positions: Tensor
    """[length]"""
    key_bias: Tensor
    """fp32 [length]: the log of the number of positions that each one stands for in attention."""


class WhisperEncoder:
    def __init__(self, checkpoint: Checkpoint, config: WhisperConfig, backend: Backend) -> None:
        self.backend = backend
        self.heads = config.encoder_heads

        def taps(name: str) -> tuple[Tensor, Tensor]:
            """A convolution as a linear layer over three frames side by side."""
            weight = checkpoint[f"model.encoder.{name}.weight"]
            return weight.transpose(1, 2).flatten(1), checkpoint[f"model.encoder.{name}.bias"]

        self.conv1 = backend.linear(*taps("conv1"), activation="gelu")
        self.conv2 = backend.linear(*taps("conv2"), activation="gelu")
        self.embeddings = backend.place(checkpoint["model.encoder.embed_positions.weight"])
        self.blocks = [
            Block(checkpoint, backend, f"model.encoder.layers.{i}") for i in range(config.encoder_layers)
        ]

    def encode(self, mel: Tensor, window: Window) -> Generator[None, None, Tensor]:
        """[frames, bins] to [length, width], before the last norm. It pauses after each layer."""
        device = self.backend.device
        x = self.conv2(_neighbours(self.conv1(_neighbours(self.backend.place(mel), 1)), 2))
        x = x.index_select(0, window.sources.to(device))
        x += self.embeddings.index_select(0, window.positions.to(device))
        key_bias = window.key_bias.to(device)
        for block in self.blocks:
            yield
            q, k, v = block.qkv(x).view(len(x), 3, self.heads, -1).unbind(1)
            x = block.out(self.backend.dense_attention(q, k, v, key_bias), x)
            x = block.down(block.up(x), x)
        return x


def _neighbours(x: Tensor, stride: int) -> Tensor:
    """[frames, width] to [frames / stride, 3 * width], as overlapping views of one zero-padded copy."""
    frames, width = x.shape
    padded = functional.pad(x, (0, 0, 1, 1)).contiguous()
    return padded.as_strided((frames // stride, 3 * width), (stride * width, 1))
