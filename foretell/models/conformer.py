"""The FastConformer encoder of NVIDIA's Parakeet models, from log-mel features to hidden states."""

from collections.abc import Generator, Sequence
from typing import Any

import torch
from torch import Tensor

from foretell.api.errors import ModelError
from foretell.kernels import Backend, Linear, LinearWeights
from foretell.kernels.torch.conformer import ConformerBlock, Filter, RelativePositions, Subsampling
from foretell.models.checkpoint import Checkpoint
from foretell.models.layers import Loader

MAX_FRAMES = 512
"""The longest sequence that the tables of positions cover: 41 s at 12.5 frames a second."""

# The values that the forward pass assumes, which are transformers' defaults.
_FIXED = {
    "hidden_act": "silu",
    "subsampler_hidden_act": "relu",
    "subsampling_conv_kernel_size": 3,
    "subsampling_conv_stride": 2,
}


class FastConformer:
    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        config: dict[str, Any] = checkpoint.config.get("encoder_config") or {}
        for key, value in _FIXED.items():
            if config.get(key, value) != value:
                raise ModelError(f"{checkpoint.name} has {key} {config[key]!r}; only {value!r} is supported")
        self.num_mel_bins: int = config.get("num_mel_bins", 80)
        self.subsampling_factor: int = config.get("subsampling_factor", 8)
        self._backend, encoder = backend, Loader(checkpoint, backend, "encoder.")

        loader = encoder.submodule("subsampling")
        depthwise = range(2, 3 * (self.subsampling_factor.bit_length() - 2), 3)
        filters = [_filter(loader.submodule(f"layers.{index}")) for index in (0, *depthwise)]
        pointwise = [linear(loader, f"layers.{index + 1}") for index in depthwise]
        self._subsample = backend.subsampling(Subsampling(filters, pointwise))
        hidden_size = len(loader["linear.bias"])

        def input_proj() -> LinearWeights:
            weight = (
                loader["linear.weight"].view(hidden_size, len(filters[0].bias), -1).mT.flatten(1)
            )  # channels last
            scale = hidden_size**0.5 if config.get("scale_input", True) else 1.0
            return LinearWeights(weight.float() * scale, loader["linear.bias"].float() * scale)

        self._input_proj = loader.cached_linear("linear", input_proj)
        embeddings = backend.place(_position_embeddings(hidden_size))
        self._blocks = [
            backend.conformer_block(_block(encoder.submodule(f"layers.{index}"), embeddings))
            for index in range(config.get("num_hidden_layers", 24))
        ]

    def encode(self, features: Sequence[Tensor]) -> Generator[None, None, tuple[Tensor, list[int]]]:
        """From each input's [frames, mels] to the packed hidden states, and how many rows each input has."""
        subsampled = [self._subsample(self._backend.place(one)) for one in features]
        x, lengths = self._input_proj(torch.cat(subsampled)), [len(one) for one in subsampled]
        del subsampled
        for block in self._blocks:
            yield
            x = block(x, lengths)
        return x, lengths


def linear(loader: Loader, name: str, norm: str | None = None, scale: float = 1.0) -> Linear:
    """A linear layer or a pointwise convolution, with or without a bias, and with its output scaled."""

    def read() -> LinearWeights:
        weight = loader[f"{name}.weight"].flatten(1)
        weight = weight if scale == 1 else weight * scale
        return LinearWeights(weight, _bias(loader, name) * scale, loader.norm(norm) if norm else None)

    return loader.cached_linear((name, norm, scale), read)


def _bias(loader: Loader, name: str) -> Tensor:
    bias = loader.get(f"{name}.bias")
    return torch.zeros(len(loader[f"{name}.weight"])) if bias is None else bias.float()


def _filter(loader: Loader) -> Filter:
    return Filter(*(loader.backend.place(loader[name]).clone() for name in ("weight", "bias")))


def _position_embeddings(hidden_size: int) -> Tensor:
    """[2 * MAX_FRAMES - 1, hidden_size] sinusoids of a query's position less a key's, in falling order."""
    frequencies = 10_000.0 ** (-torch.arange(0, hidden_size, 2) / hidden_size)
    angles = torch.arange(MAX_FRAMES - 1, -MAX_FRAMES, -1)[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)


def _block(loader: Loader, position_embeddings: Tensor) -> ConformerBlock:
    backend, attention, conv = loader.backend, loader.submodule("self_attn"), loader.submodule("conv")

    def feed_forward(name: str) -> tuple[Linear, Linear]:
        return linear(loader, f"{name}.linear1", f"norm_{name}"), linear(loader, f"{name}.linear2", scale=0.5)

    # A score is (q + u) . key + (q + v) . position. With u in the queries' bias, (v - u) . position is left.
    u, v = attention["bias_u"].float(), attention["bias_v"].float()  # [heads, head_dim]

    def qkv_proj() -> LinearWeights:
        weights = [attention[f"{name}_proj.weight"] for name in "qkv"]
        q_bias, *kv_biases = (_bias(attention, f"{name}_proj") for name in "qkv")
        bias = torch.cat([q_bias + u.flatten(), *kv_biases])
        return LinearWeights(torch.cat(weights), bias, loader.norm("norm_self_att"))

    keys = linear(attention, "relative_k_proj")(position_embeddings).view(-1, *u.shape).transpose(0, 1)

    scale = conv["norm.weight"].float() * (conv["norm.running_var"].float() + 1e-5).rsqrt()
    bias = (_bias(conv, "depthwise_conv") - conv["norm.running_mean"]) * scale + conv["norm.bias"]
    return ConformerBlock(
        *feed_forward("feed_forward1"),
        attention.cached_linear("qkv_proj", qkv_proj),
        linear(attention, "o_proj"),
        linear(loader, "conv.pointwise_conv1", "norm_conv"),
        linear(conv, "pointwise_conv2"),
        *feed_forward("feed_forward2"),
        RelativePositions(keys, (keys @ backend.place(v - u)[:, :, None])[:, :, 0]),
        Filter(backend.place(conv["depthwise_conv.weight"] * scale[:, None, None]), backend.place(bias)),
        loader.device_norm("norm_out"),
    )
