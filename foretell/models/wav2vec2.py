"""wav2vec2 and HuBERT with a CTC head, over a whole utterance or in blocks.

In blocks, each second of audio costs the same. A window is a block and its look-ahead. Each frame passes
through the convolutions once. In the transformer a window attends to itself and to the cached keys and values
of earlier blocks, so only the look-ahead is computed again, and the left context costs no matmul.
"""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, linear, pad

from foretell.api.errors import ModelError
from foretell.api.options import SAMPLE_RATE
from foretell.kernels import Backend, TreeBatch
from foretell.models.checkpoint import Checkpoint
from foretell.models.layers import Attention, Loader, TransformerBlock, conv1d, im2col, packed_attention

MODEL_TYPES = ("wav2vec2", "hubert")

_CONV_NORM_EPS = 1e-5
# Taken by the convolutions at a time: the first one holds 64 rows for each frame.
_CHUNK_FRAMES = {"cpu": 50, "cuda": 1_500}
_BATCH_FRAMES = {"cpu": 0, "cuda": 12_000}  # one utterance keeps a CPU busy


@dataclass(frozen=True)
class Wav2Vec2Config:
    prefix: str
    conv_kernel: tuple[int, ...]
    conv_stride: tuple[int, ...]
    group_norm: bool
    """Whether the first convolution is normalised over time. If not, each one is over its channels."""
    do_normalize: bool
    """Whether the samples are standardised first."""
    norm_first: bool
    hidden_size: int
    num_layers: int
    num_heads: int
    pos_conv_kernel: int
    pos_conv_groups: int
    layer_norm_eps: float

    @property
    def hop_length(self) -> int:
        """Samples between frames."""
        return math.prod(self.conv_stride)

    @property
    def receptive_field(self) -> int:
        """Samples that one frame depends on."""
        return 1 + sum((k - 1) * math.prod(self.conv_stride[:i]) for i, k in enumerate(self.conv_kernel))

    def num_frames(self, num_samples: int) -> int:
        return max((num_samples - self.receptive_field) // self.hop_length + 1, 0)

    def sample_range(self, start: int, stop: int) -> slice:
        """The samples of the frames from `start` up to `stop`."""
        return slice(start * self.hop_length, (stop - 1) * self.hop_length + self.receptive_field)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "Wav2Vec2Config":
        config, name = checkpoint.config, checkpoint.name
        architectures = config.get("architectures") or ["ForCTC"]
        if "lm_head.weight" not in checkpoint or not any(x.endswith("ForCTC") for x in architectures):
            raise ModelError(f"{name} has no CTC head: it was not fine-tuned for speech recognition")
        for feature in ("add_adapter", "adapter_attn_dim", "conv_pos_batch_norm"):
            if config.get(feature):
                raise ModelError(f"{name} sets {feature}, which is not supported")
        for key in ("hidden_act", "feat_extract_activation"):
            if config.get(key, "gelu") != "gelu":
                raise ModelError(f"{name} has a {key} of {config[key]!r}; only gelu is supported")
        preprocessor = {}
        if checkpoint.has("preprocessor_config.json"):
            preprocessor = checkpoint.json("preprocessor_config.json")
        if preprocessor.get("sampling_rate", SAMPLE_RATE) != SAMPLE_RATE:
            raise ModelError(f"{name} expects {preprocessor['sampling_rate']} Hz; only 16 kHz is supported")
        try:
            return cls(
                prefix=f"{config['model_type']}.",
                conv_kernel=tuple(config["conv_kernel"]),
                conv_stride=tuple(config["conv_stride"]),
                group_norm=config["feat_extract_norm"] == "group",
                do_normalize=preprocessor.get("do_normalize", True),
                norm_first=config["do_stable_layer_norm"],
                hidden_size=config["hidden_size"],
                num_layers=config["num_hidden_layers"],
                num_heads=config["num_attention_heads"],
                pos_conv_kernel=config["num_conv_pos_embeddings"],
                pos_conv_groups=config["num_conv_pos_embedding_groups"],
                layer_norm_eps=config["layer_norm_eps"],
            )
        except KeyError as error:
            raise ModelError(f"config.json of {name} lacks {error}") from error


@dataclass(frozen=True)
class InputStats:
    """Sums over the first convolution's inputs, which give the statistics of the samples and of its outputs.

    The model normalises by those of a whole utterance. A stream uses those of its audio so far.
    """

    count: int
    sums: np.ndarray  # [kernel]
    products: np.ndarray  # [kernel, kernel]

    def __add__(self, other: "InputStats") -> "InputStats":
        return InputStats(self.count + other.count, self.sums + other.sums, self.products + other.products)


class FeatureEncoder:
    """The convolutions and the feature projection, from samples to frames."""

    def __init__(self, loader: Loader, config: Wav2Vec2Config) -> None:
        self._config, self._backend = config, loader.backend
        convs = replace(loader, norm_eps=_CONV_NORM_EPS).submodule("feature_extractor.conv_layers")
        layers = [convs.submodule(str(i)) for i in range(len(config.conv_kernel))]
        weights = [(x["conv.weight"], x.get("conv.bias")) for x in layers]
        weight, bias = weights[0]
        self._weight = weight[:, 0].double().numpy()
        self._bias = np.zeros(len(weight)) if bias is None else bias.double().numpy()
        self._group_norm = layers[0].norm("layer_norm") if config.group_norm else None
        self._norms = [] if config.group_norm else [layer.device_norm("layer_norm") for layer in layers]
        self._convs = [conv1d(loader.backend, *conv, None if self._norms else "gelu") for conv in weights[1:]]
        projection = loader.submodule("feature_projection")
        norm = projection.norm("layer_norm") if "layer_norm.weight" in projection else None
        self._projection = projection.linear("projection", norm=norm)

    def input_stats(self, samples: np.ndarray) -> InputStats:
        kernel, stride = self._config.conv_kernel[0], self._config.conv_stride[0]
        inputs = np.lib.stride_tricks.sliding_window_view(samples, kernel)[::stride].astype(np.float64)
        return InputStats(len(inputs), inputs.sum(0), np.einsum("ti,tj->ij", inputs, inputs))

    def __call__(self, samples: np.ndarray, stats: InputStats) -> Tensor:
        """[frames, hidden_size]. Each frame depends only on its own samples and on `stats`."""
        kernels, strides, device = self._config.conv_kernel, self._config.conv_stride, self._backend.device
        weight, bias = (torch.from_numpy(x).to(device, torch.float32) for x in self._first_conv(stats))
        inputs = torch.from_numpy(samples).to(device).unfold(0, kernels[0], strides[0])
        x = self._backend.place(linear(inputs, weight, bias))
        x = gelu(self._norms[0](x) if self._norms else x)
        for i, conv in enumerate(self._convs, 1):
            x = conv(im2col(x, kernels[i], strides[i]))
            if self._norms:
                x = gelu(self._norms[i](x))
        return self._projection(x)

    def _first_conv(self, stats: InputStats) -> tuple[np.ndarray, np.ndarray]:
        """Its weight and bias, with the normalising of the samples and its own group norm folded in."""
        weight, bias, mean = self._weight, self._bias, stats.sums / stats.count
        covariance = stats.products / stats.count - np.outer(mean, mean)
        if self._config.do_normalize:
            weight = weight / np.sqrt(max(covariance.diagonal().mean(), 0) + 1e-7)
            bias = bias - weight.sum(1) * mean.mean()
        if (norm := self._group_norm) is not None and norm.bias is not None:
            variance = np.einsum("ci,ij,cj->c", weight, covariance, weight).clip(0)
            weight = weight * (norm.weight.double().numpy() / np.sqrt(variance + norm.eps))[:, None]
            bias = norm.bias.double().numpy() - (weight * mean).sum(1)
        return weight, bias


class EncoderLayer:
    """A transformer block. Its norms come before attention and the MLP, or after them."""

    def __init__(self, checkpoint: Checkpoint, config: Wav2Vec2Config, backend: Backend, name: str) -> None:
        layer = Loader(checkpoint, backend, f"{name}.", config.layer_norm_eps)
        norms = ("layer_norm", "final_layer_norm")
        attention_norm, mlp_norm = map(layer.norm, norms) if config.norm_first else (None, None)
        self._post_norms = [] if config.norm_first else [layer.device_norm(norm) for norm in norms]
        self._block = TransformerBlock(
            config.num_heads,
            layer.linear(*(f"attention.{x}_proj" for x in "qkv"), norm=attention_norm),
            layer.linear("attention.out_proj"),
            layer.linear("feed_forward.intermediate_dense", norm=mlp_norm, activation="gelu"),
            layer.linear("feed_forward.output_dense"),
        )

    def __call__(self, x: Tensor, attention: Attention) -> Tensor:
        if not self._post_norms:
            return self._block(x, attention)
        x = self._post_norms[0](self._block.self_attention(x, attention))
        return self._post_norms[1](self._block.mlp(x))


class Wav2Vec2:
    """An `Encoder` of whole utterances, for the engine."""

    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        self.config = config = Wav2Vec2Config.from_checkpoint(checkpoint)
        self.backend, loader = backend, Loader(checkpoint, backend, config.prefix, config.layer_norm_eps)
        self.batch_frames = _BATCH_FRAMES[backend.device.type]
        self.feature_encoder = FeatureEncoder(loader, config)
        names = (f"{config.prefix}encoder.layers.{i}" for i in range(config.num_layers))
        self.layers = [EncoderLayer(checkpoint, config, backend, name) for name in names]
        self._norm = loader.device_norm("encoder.layer_norm")
        # Not in int8: it is small, and every label depends on it.
        self._lm_head = backend.place(checkpoint["lm_head.weight"]), backend.place(checkpoint["lm_head.bias"])
        self.vocab_size = len(self._lm_head[1])

        # The position embedding is a grouped convolution under weight normalisation, which has two spellings.
        conv, keys = loader.submodule("encoder.pos_conv_embed.conv"), ("weight_g", "weight_v")
        if "weight_g" not in conv:
            keys = ("parametrizations.weight.original0", "parametrizations.weight.original1")
        gain, direction = (conv[key].float() for key in keys)
        weight = gain * direction / direction.norm(dim=(0, 1), keepdim=True)
        weights, biases = weight.chunk(config.pos_conv_groups), conv["bias"].chunk(config.pos_conv_groups)
        self._pos_convs = [conv1d(backend, *group, "gelu") for group in zip(weights, biases, strict=True)]

    def embed(self, features: Tensor, first: int) -> Tensor:
        """The first layer's input for `features[first:]`. Earlier rows are context for the convolution."""
        kernel, groups = self.config.pos_conv_kernel, self.config.pos_conv_groups
        padded = pad(features, (0, 0, kernel // 2, (kernel - 1) // 2))[first:]
        grouped = padded.view(len(padded), groups, -1).transpose(0, 1).contiguous()
        positions = [conv(im2col(x, kernel, 1)) for conv, x in zip(self._pos_convs, grouped, strict=True)]
        x = torch.cat(positions, dim=1).add_(features[first:])
        return x if self.config.norm_first else self._norm(x)

    def ctc_head(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """From the last layer's output: the hidden states, and fp32 logits of [frames, vocab_size]."""
        hidden = self._norm(x) if self.config.norm_first else x
        return hidden, linear(hidden, *self._lm_head).float()

    def encode(
        self, inputs: Sequence[np.ndarray], attention: Attention | None = None
    ) -> Generator[None, None, Sequence[Tensor]]:
        """The logits of whole utterances, each of at least one frame. It yields between chunks and layers.

        Only the transformer takes them together. Padding would change the convolutions' norms over time.
        """
        embedded = []
        for samples in inputs:
            embedded.append((yield from self._embed_utterance(samples)))
        x, lengths = torch.cat(embedded), [len(rows) for rows in embedded]
        attention = attention or packed_attention(self.backend, lengths)
        for layer in self.layers:
            yield
            x = layer(x, attention)
        return torch.split(self.ctc_head(x)[1], lengths)

    def _embed_utterance(self, samples: np.ndarray) -> Generator[None, None, Tensor]:
        config, stats, chunks = self.config, self.feature_encoder.input_stats(samples), []
        size = _CHUNK_FRAMES[self.backend.device.type]
        for first in range(0, config.num_frames(len(samples)), size):
            chunks.append(self.feature_encoder(samples[config.sample_range(first, first + size)], stats))
            yield
        return self.embed(torch.cat(chunks), 0)


@dataclass(frozen=True)
class BlockConfig:
    """In frames: a block's size, its look-ahead, and its left context, which is a multiple of its size."""

    size: int
    ahead: int
    behind: int

    @property
    def window(self) -> int:
        return self.size + self.ahead


class Window(NamedTuple):
    hidden: Tensor  # [frames, hidden_size]
    logits: Tensor  # fp32 [frames, vocab_size]
    size: int
    """The number of frames in the block. The rest are look-ahead, and come again in the next window."""


class Adapters(NamedTuple):
    """A trained bottleneck adapter before each layer, with a bias for each position in the window."""

    down: Tensor  # [layers, rank, hidden_size]
    places: Tensor  # [layers, window, rank]: the position bias
    up: Tensor  # [layers, rank, hidden_size]

    def __call__(self, layer: int, x: Tensor) -> Tensor:
        """For [..., frames, hidden_size]."""
        inner = layer_norm(x, x.shape[-1:]) @ self.down[layer].T + self.places[layer, : x.shape[-2]]
        return x + gelu(inner) @ self.up[layer]


def compute_prefix_kv(model: Wav2Vec2, samples: np.ndarray, stride: int) -> Tensor:
    """[layers, 2, heads, frames / stride, head_dim]: every n-th key and value of a whole utterance."""
    layers = []

    def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        layers.append(torch.stack([k[::stride], v[::stride]]).transpose(1, 2))
        return model.backend.dense_attention(q, k, v)

    for _ in model.encode([samples], attention):
        pass
    return torch.stack(layers).to(model.backend.cache_dtype)


class BlockEncoder:
    """Encodes one utterance block by block. Every window also attends to `prefix_kv`."""

    def __init__(
        self, model: Wav2Vec2, blocks: BlockConfig, prefix_kv: Tensor, adapters: Adapters | None = None
    ) -> None:
        self._model, self._blocks, self._adapters = model, blocks, adapters
        # The KV rows are the window's, then the prefix's, then a ring buffer of earlier blocks. Their order
        # does not matter, since this model's attention has no positions.
        *shape, prefix_len, head_dim = prefix_kv.shape
        self._ring_start = blocks.window + prefix_len
        self._kv_cache = prefix_kv.new_empty(*shape, self._ring_start + blocks.behind, head_dim)
        self._kv_cache[:, :, :, blocks.window : self._ring_start] = prefix_kv
        self._features = model.backend.place(torch.empty(0, model.config.hidden_size))
        """The feature encoder's latest frames, which end at frame `_features_end`."""
        self._features_end = 0
        self._stats: InputStats | None = None
        self.done = 0
        """The number of frames in the blocks so far."""

    def step(self, samples: np.ndarray, ended: bool) -> Window | None:
        """The next window of `samples`, which start with the utterance, or None if it needs more of them."""
        if (x := self.embed(samples, ended)) is None:
            return None
        return self.commit(self.forward([self], x[None])[0])

    def embed(self, samples: np.ndarray, ended: bool) -> Tensor | None:
        """The first part of `step`: that window's input to the layers, [frames, hidden_size]."""
        model, blocks, config = self._model, self._blocks, self._model.config
        end = min(config.num_frames(len(samples)), self.done + blocks.window)
        length = end - self.done
        if length < (1 if ended else blocks.window):
            return None
        if end > self._features_end:
            new_samples = samples[config.sample_range(self._features_end, end)]
            stats = model.feature_encoder.input_stats(new_samples)
            self._stats = stats if self._stats is None else self._stats + stats
            features = torch.cat([self._features, model.feature_encoder(new_samples, self._stats)])
            self._features, self._features_end = features[-length - config.pos_conv_kernel // 2 :], end
        return model.embed(self._features, len(self._features) - length)

    @staticmethod
    def forward(encoders: Sequence["BlockEncoder"], x: Tensor) -> Tensor:
        """The layers, over a window of each of several like encoders: [encoders, frames, hidden_size].

        It writes only the windows' own KV rows, so it may be repeated until they are committed.
        """
        model, adapters, length = encoders[0]._model, encoders[0]._adapters, x.shape[1]
        backend, batches = model.backend, [encoder._layout(length) for encoder in encoders]
        first, sizes = batches[0].spans[0].kv_start, [batch.spans[0].prefix_len for batch in batches]
        if backend.pads_batches:
            biases = [torch.zeros(size, device=x.device) for size in sizes]
            attend = backend.encoder_attention([length] * len(sizes), biases)

        def attention(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            caches = [encoder._kv_cache[layer] for encoder in encoders]  # each [2, heads, rows, head_dim]
            for cache, kv in zip(caches, torch.split(torch.stack([k, v]), length, 1), strict=True):
                cache[:, :, first : first + length] = kv.transpose(1, 2)
            if backend.pads_batches:
                kvs = (cache.narrow(2, first, size) for cache, size in zip(caches, sizes, strict=True))
                return attend(q, [kv.permute(2, 0, 1, 3) for kv in kvs])
            return torch.cat([*map(backend.cross_attention, torch.split(q, length), caches, batches)])

        for index, layer in enumerate(model.layers):
            x = x if adapters is None else adapters(index, x)
            x = layer(x.flatten(0, 1), partial(attention, index)).view(x.shape)
        return x

    def commit(self, x: Tensor) -> Window:
        """The last part of `step`: from this encoder's output of `forward`, keep its block's KV rows."""
        blocks, length = self._blocks, len(x)
        size = blocks.size if length == blocks.window else length  # a short window is the last
        if length == blocks.window:
            row = self._ring_start + self.done % blocks.behind
            self._kv_cache[:, :, :, row : row + size] = self._kv_cache[:, :, :, :size]
        self.done += size
        return Window(*self._model.ctc_head(x), size)

    def _layout(self, length: int) -> TreeBatch:
        """The KV rows that a window of so many frames attends to, as a prefix. Its own come first."""
        first, end = self._blocks.window - length, self._ring_start + min(self.done, self._blocks.behind)
        return TreeBatch([range(-1, length - 1)], [first], [end - first], self._model.backend.device)
