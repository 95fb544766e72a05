"""A FastConformer's subsampling and its block. Each is one call in C."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from foretell.kernels.torch.linear import Linear, Norm
from foretell.kernels.torch.padding import Padding


class Filter(NamedTuple):
    """A convolution in which each output channel reads one input channel."""

    weight: Tensor
    """[channels, 1, *kernel], as torch keeps it."""
    bias: Tensor

    def convolve(self, x: Tensor, stride: int = 1) -> Tensor:
        """Of [batch, channels, ...], padded with zeros by half of the kernel.

        Only this form of the operator can leave out cuDNN, which builds a plan for each new length.
        """
        padding = [size // 2 for size in self.weight.shape[2:]]
        return torch._convolution(
            x,
            self.weight,
            self.bias,
            stride=[stride] * len(padding),
            padding=padding,
            dilation=[1] * len(padding),
            transposed=False,
            output_padding=[0] * len(padding),
            groups=x.shape[1],
            benchmark=False,
            deterministic=False,
            cudnn_enabled=False,
            allow_tf32=False,
        )


@dataclass(frozen=True)
class Subsampling:
    """3x3 convolutions of stride 2, each with a ReLU. All but the first are depthwise separable."""

    filters: Sequence[Filter]
    pointwise: Sequence[Linear]
    """One after each filter but the first."""

    def __call__(self, features: Tensor) -> Tensor:
        """From [frames, mels] to [fewer frames, fewer mels * channels]."""
        x = self.filters[0].convolve(features[None, None], stride=2)[0].relu_()
        for depthwise, pointwise in zip(self.filters[1:], self.pointwise, strict=True):
            x = depthwise.convolve(x[None], stride=2)[0]
            x = pointwise(x.flatten(1).T.contiguous()).relu_().T.reshape(x.shape)
        return x.permute(1, 2, 0).flatten(1).contiguous()


class RelativePositions(NamedTuple):
    """Transformer-XL's position terms, tabled. Entry `max_frames - 1 + j - i` is for query i and key j."""

    keys: Tensor
    """[heads, 2 * max_frames - 1, head_dim]"""
    bias: Tensor
    """[heads, 2 * max_frames - 1], added to the product of a query and `keys`."""


def relative_attention(qkv: Tensor, positions: RelativePositions, padding: Tensor | None = None) -> Tensor:
    """Self-attention, from [batch, frames, 3, heads, head_dim] to [batch, frames, heads * head_dim].

    `padding` is bool [batch, frames], and true for the keys that are left out.
    """
    (batch, frames, _, heads, head_dim), centre = qkv.shape, positions.keys.shape[1] // 2
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    reach, rows = slice(centre - frames + 1, centre + frames), q.transpose(0, 1).flatten(1, 2)
    scores = torch.baddbmm(positions.bias[:, None, reach], rows, positions.keys[:, reach].mT)
    # Each row starts one column to the left of the row above, which turns distances into keys.
    strides = frames * (2 * frames - 1), scores.stride(0), 2 * frames - 2, 1
    mask = scores.as_strided((batch, heads, frames, frames), strides, frames - 1) * head_dim**-0.5
    if padding is not None:
        mask.masked_fill_(padding[:, None, None], -torch.inf)
    return functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)


class PackedLayer(Protocol):
    def __call__(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        """x is [frames, hidden_size]: sequences of these lengths, one after another with no padding."""


@dataclass(frozen=True)
class ConformerBlock:
    """Feed-forward, self-attention, convolution, feed-forward. Each one's norm is in its first layer."""

    up_proj1: Linear
    down_proj1: Linear
    """Halved, as is the second, since a feed-forward module takes half a step."""
    qkv_proj: Linear
    out_proj: Linear
    pointwise1: Linear
    pointwise2: Linear
    up_proj2: Linear
    down_proj2: Linear
    positions: RelativePositions
    depthwise: Filter
    """With the batch norm folded in."""
    norm: Norm

    def __call__(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        x = self.down_proj1(functional.silu(self.up_proj1(x)), residual=x)
        qkv = self.qkv_proj(x).view(len(x), 3, len(self.positions.keys), -1)
        x = self.out_proj(self._attend(qkv, lengths), residual=x)
        convolved = self._convolve(functional.glu(self.pointwise1(x)), lengths)
        x = self.pointwise2(functional.silu(convolved.contiguous()), residual=x)
        return self.norm(self.down_proj2(functional.silu(self.up_proj2(x)), residual=x))

    def _attend(self, qkv: Tensor, lengths: Sequence[int]) -> Tensor:
        return torch.cat(
            [relative_attention(one[None], self.positions)[0] for one in qkv.split_with_sizes(lengths)]
        )

    def _convolve(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        return torch.cat([self.depthwise.convolve(one.T[None])[0].T for one in x.split_with_sizes(lengths)])


class PaddedConformerBlock(ConformerBlock):
    """A block whose attention and convolution take all sequences at once, as a padded batch."""

    def _attend(self, qkv: Tensor, lengths: Sequence[int]) -> Tensor:
        padding = _padding(tuple(lengths), qkv.device)
        return padding.pack(relative_attention(padding.pad(qkv), self.positions, padding.mask))

    def _convolve(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        padding = _padding(tuple(lengths), x.device)
        padded = padding.pad(x).masked_fill_(padding.mask[:, :, None], 0)
        return padding.pack(self.depthwise.convolve(padded.mT).mT)


_padding = lru_cache(maxsize=8)(Padding)  # A batch's blocks share one, and a few batches may take turns.
