"""A FastConformer's subsampling and its block. Each is one call in C."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from foretell.kernels.torch.linear import Linear, Norm


class Filter(NamedTuple):
    """A convolution in which each output channel reads one input channel."""

    weight: Tensor
    """[channels, 1, *kernel], as torch keeps it."""
    bias: Tensor


@dataclass(frozen=True)
class Subsampling:
    """3x3 convolutions of stride 2, each with a ReLU. All but the first are depthwise separable."""

    filters: Sequence[Filter]
    pointwise: Sequence[Linear]
    """One after each filter but the first."""

    def __call__(self, features: Tensor) -> Tensor:
        """From [frames, mels] to [fewer frames, fewer mels * channels]."""
        x = functional.conv2d(features[None], *self.filters[0], stride=2, padding=1).relu_()
        for depthwise, pointwise in zip(self.filters[1:], self.pointwise, strict=True):
            x = functional.conv2d(x, *depthwise, stride=2, padding=1, groups=len(x))
            x = pointwise(x.flatten(1).T.contiguous()).relu_().T.reshape(x.shape)
        return x.permute(1, 2, 0).flatten(1).contiguous()


class RelativePositions(NamedTuple):
    """Transformer-XL's position terms, tabled. Entry `max_frames - 1 + j - i` is for query i and key j."""

    keys: Tensor
    """[heads, 2 * max_frames - 1, head_dim]"""
    bias: Tensor
    """[heads, 2 * max_frames - 1], added to the product of a query and `keys`."""


def relative_attention(qkv: Tensor, positions: RelativePositions) -> Tensor:
    """Unmasked self-attention, from [frames, 3, heads, head_dim] to [frames, heads * head_dim]."""
    (frames, _, heads, head_dim), centre = qkv.shape, positions.keys.shape[1] // 2
    q, k, v = qkv.permute(1, 2, 0, 3)
    reach = slice(centre - frames + 1, centre + frames)
    scores = torch.baddbmm(positions.bias[:, None, reach], q, positions.keys[:, reach].mT)
    # Each row starts one column to the left of the row above, which turns distances into keys.
    scores = scores.as_strided((heads, frames, frames), (scores.stride(0), 2 * frames - 2, 1), frames - 1)
    mask = scores * head_dim**-0.5
    attended = functional.scaled_dot_product_attention(q[None], k[None], v[None], mask[None])
    return attended[0].transpose(0, 1).reshape(frames, -1)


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
        attended = [relative_attention(one, self.positions) for one in qkv.split_with_sizes(lengths)]
        x = self.out_proj(torch.cat(attended), residual=x)
        convolved = [
            self._convolve(one) for one in functional.glu(self.pointwise1(x)).split_with_sizes(lengths)
        ]
        x = self.pointwise2(functional.silu(torch.cat(convolved).contiguous()), residual=x)
        return self.norm(self.down_proj2(functional.silu(self.up_proj2(x)), residual=x))

    def _convolve(self, x: Tensor) -> Tensor:
        return functional.conv1d(x.T, *self.depthwise, padding="same", groups=x.shape[1]).T
