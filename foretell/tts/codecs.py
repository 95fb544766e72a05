"""Streaming decoders of neural audio codecs: from frames of codes to samples, a few frames at a time."""

from dataclasses import dataclass, field
from math import prod
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import elu, scaled_dot_product_attention

from foretell.api.errors import ModelError
from foretell.kernels import Backend, Linear, Norm
from foretell.models.checkpoint import Checkpoint
from foretell.models.rope import compute_freqs_cis, inverse_frequencies, rotate_halves
from foretell.tts.model import Layout

MIMI = "kyutai/mimi"

_MIMI_REQUIRED = {"use_causal_conv": True, "num_residual_layers": 1, "use_conv_shortcut": False}
_MIMI_CODEBOOKS = 32  # the published configuration leaves it to transformers' default
_MIN_INT8_CHANNELS = 256  # quantizing the last, narrow layers would be heard as hiss
_LOOK_BACK, _LOOK_AHEAD = 50, 5  # frames of context around a window, as NeuTTS streams


@dataclass
class CodecState:
    """One phrase's streaming state."""

    frames: int = 0
    """Those whose samples have been returned."""
    cache: dict[object, Tensor] = field(default_factory=dict)
    """What each layer keeps of earlier frames."""


class Codec(Protocol):
    sample_rate: int
    frame_samples: int
    codebook_size: int
    first_chunk_frames: int
    """The frames to decode first. Later chunks may be larger, which costs less."""

    def decode(self, codes: Tensor, state: CodecState, last: bool) -> Tensor:
        """fp32 samples on the CPU, for new [frames, codebooks]. Some may be held back until `last`."""


def load_codec(layout: Layout, backend: Backend) -> Codec:
    name, size, count = layout.codec, layout.codebook_size, layout.num_codebooks
    checkpoint = Checkpoint(name, vocabulary=False)
    if (kind := checkpoint.config.get("model_type")) not in ("mimi", "xcodec2", "neucodec"):
        raise ModelError(f"the codec {name} is of type {kind!r}, and not mimi, xcodec2 or neucodec")
    codec = Mimi(checkpoint, count, backend) if kind == "mimi" else WindowedCodec(checkpoint, backend)
    if codec.codebook_size != size:
        raise ModelError(f"the model has {size} codes, and the codec {name} has {codec.codebook_size}")
    return codec


def _prepend_history(cache: dict[object, Tensor], layer: object, x: Tensor, rows: int) -> Tensor:
    """Put the layer's last `rows` input rows before `x`. At the start they are zeros."""
    joined = torch.cat([cache[layer] if layer in cache else x.new_zeros(rows, x.shape[1]), x])
    cache[layer] = joined[len(x) :]
    return joined


@dataclass(frozen=True, eq=False)
class _Conv1d:
    """A causal convolution of [time, channels], as a linear layer over a window of rows."""

    linear: Linear
    window: int
    channels: int

    def __call__(self, x: Tensor, cache: dict[object, Tensor]) -> Tensor:
        rows, width = x.shape
        joined = _prepend_history(cache, self, x, self.window - 1) if self.window > 1 else x
        return self.linear(joined.as_strided((rows, self.window * width), (width, 1))).view(-1, self.channels)


class _TransformerLayer:
    def __init__(self, checkpoint: Checkpoint, number: int, backend: Backend) -> None:
        config = checkpoint.config
        self._heads, self._window = config["num_attention_heads"], config["sliding_window"]

        def read(key: str) -> Tensor:
            return checkpoint[f"decoder_transformer.layers.{number}.{key}"]

        def norm(name: str) -> Norm:
            return Norm(read(f"{name}.weight"), read(f"{name}.bias"), config["norm_eps"])

        def scaled_linear(part: str, name: str) -> Linear:
            return backend.linear(read(f"{part}.{name}.weight") * read(f"{part}_layer_scale.scale")[:, None])

        qkv = torch.cat([read(f"self_attn.{part}_proj.weight") for part in "qkv"])
        self._qkv = backend.linear(qkv, norm=norm("input_layernorm"))
        self._out = scaled_linear("self_attn", "o_proj")
        self._up = backend.linear(read("mlp.fc1.weight"), None, norm("post_attention_layernorm"), "gelu")
        self._down = scaled_linear("mlp", "fc2")

    def __call__(self, x: Tensor, freqs_cis: Tensor, cache: dict[object, Tensor]) -> Tensor:
        qkv = self._qkv(x).view(len(x), 3, self._heads, -1).permute(1, 2, 0, 3)  # [3, heads, time, size]
        qkv[:2] = rotate_halves(qkv[:2], freqs_cis)
        kv = torch.cat([cache[self], qkv[1:]], 2) if self in cache else qkv[1:]
        cache[self], cached = kv[:, :, 1 - self._window :], kv.shape[2] - len(x)
        mask = x.new_ones(len(x), kv.shape[2], dtype=torch.bool).tril(cached).triu(cached + 1 - self._window)
        attended = scaled_dot_product_attention(qkv[:1], kv[:1], kv[1:], mask)[0]
        x = self._out(attended.transpose(0, 1).reshape(len(x), -1), x)
        return self._down(self._up(x), x)


def mimi_codebooks(checkpoint: Checkpoint, num_codebooks: int) -> Tensor:
    """fp32 [codebooks, codebook size, width]: what each code adds to a frame."""
    config, vectors = checkpoint.config, []
    if num_codebooks > (books := config.get("num_quantizers", _MIMI_CODEBOOKS)):
        raise ModelError(f"{checkpoint.name} has only {books} codebooks")
    for index in range(num_codebooks):
        acoustic = index - config["num_semantic_quantizers"]
        name = f"quantizer.{'semantic' if acoustic < 0 else 'acoustic'}_residual_vector_quantizer"
        book = f"{name}.layers.{index if acoustic < 0 else acoustic}.codebook"
        means = checkpoint[f"{book}.embed_sum"] / checkpoint[f"{book}.cluster_usage"].clamp_min(1e-5)[:, None]
        vectors.append(means @ checkpoint[f"{name}.output_proj.weight"][:, :, 0].T)
    return torch.stack(vectors).float()


class Mimi:
    """Mimi's decoder. It is causal, so streaming gives the same samples as decoding the whole."""

    first_chunk_frames = 2

    def __init__(self, checkpoint: Checkpoint, num_codebooks: int, backend: Backend) -> None:
        config = checkpoint.config
        if keys := [key for key, value in _MIMI_REQUIRED.items() if config.get(key, value) != value]:
            raise ModelError(f"{checkpoint.name} sets {keys[0]} in a way that is not supported")
        ratios = config["upsampling_ratios"]
        self.sample_rate: int = config["sampling_rate"]
        self.frame_samples, self.codebook_size = 2 * prod(ratios), int(config["codebook_size"])
        self._codebooks = backend.place(mimi_codebooks(checkpoint, num_codebooks))
        self._upsample = backend.place(checkpoint["upsample.conv.weight"][:, 0].T)  # [4, width]
        self._layers = [_TransformerLayer(checkpoint, n, backend) for n in range(config["num_hidden_layers"])]
        size, theta = config["head_dim"], (config.get("rope_parameters") or config)["rope_theta"]
        self._inv_freq = inverse_frequencies(size, theta)
        precise = Backend(backend.device, "fp32", backend.threads) if backend.precision == "int8" else backend

        def conv(name: str, stride: int = 0) -> _Conv1d:
            """With a stride it is transposed: each row and the one before it make `stride` rows."""
            weight, bias = (checkpoint[f"decoder.layers.{name}.conv.{part}"] for part in ("weight", "bias"))
            if stride:
                rows = torch.unflatten(weight, 2, (2, stride)).flip(2).permute(3, 1, 2, 0).flatten(0, 1)
            else:
                rows = weight.transpose(1, 2)
            kernels = backend if rows.shape[2] >= _MIN_INT8_CHANNELS else precise
            linear = kernels.linear(rows.flatten(1).contiguous(), bias.repeat(stride or 1))
            return _Conv1d(linear, rows.shape[1], len(bias))

        self._first, self._last = conv("0"), conv(f"{3 * len(ratios) + 2}")
        self._stages = [
            (conv(f"{3 * n + 2}", ratio), *(conv(f"{3 * n + 3}.block.{i}") for i in (1, 3)))
            for n, ratio in enumerate(ratios)
        ]

    def decode(self, codes: Tensor, state: CodecState, last: bool) -> Tensor:
        if not len(codes):
            return torch.empty(0)
        x, cache = self._codebooks[torch.arange(codes.shape[1]), codes].sum(1), state.cache
        joined = _prepend_history(cache, self, x, 1)[:, None]
        x = (joined[1:] * self._upsample[:2] + joined[:-1] * self._upsample[2:]).flatten(0, 1).contiguous()
        freqs_cis = compute_freqs_cis(self._inv_freq, torch.arange(len(x)) + 2 * state.frames).to(x.device)
        state.frames += len(codes)
        for layer in self._layers:
            x = layer(x, freqs_cis, cache)
        x = self._first(x, cache)
        for upsample, narrow, widen in self._stages:
            x = upsample(elu(x), cache)
            x = widen(elu(narrow(elu(x), cache)), cache).add_(x)
        return self._last(elu(x), cache)[:, 0].float().cpu()


class WindowedCodec:
    """X-codec2 or NeuCodec, through transformers. They are not causal, so they decode overlapping windows."""

    first_chunk_frames = 25 + _LOOK_AHEAD

    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        from transformers import AutoModel

        try:
            model = AutoModel.from_pretrained(checkpoint.folder, dtype=torch.float32, use_safetensors=True)
        except Exception as error:  # the library raises many kinds
            raise ModelError(f"cannot load the codec {checkpoint.name}: {error}") from error
        model.semantic_encoder = model.acoustic_encoder = None  # unused, and most of its memory
        self._model, self._device, config = model.to(backend.device).eval(), backend.device, model.config
        self.sample_rate: int = getattr(config, "output_sampling_rate", None) or config.sampling_rate
        self.frame_samples: int = config.hop_length
        self.codebook_size: int = prod(config.quantization_levels)

    def decode(self, codes: Tensor, state: CodecState, last: bool) -> Tensor:
        codes = state.cache["codes"] = torch.cat([state.cache.get("codes", codes[:0]), codes])
        start, end, hop = state.frames, len(codes) - (0 if last else _LOOK_AHEAD), self.frame_samples
        if end <= start:
            return torch.empty(0)
        context = min(start, _LOOK_BACK)
        samples, count = self.decode_window(codes[start - context :])[context * hop :], (end - start) * hop
        if start:  # cross-fade with the previous window, over one frame
            samples[:hop] = state.cache["overlap"].lerp(samples[:hop], torch.linspace(0, 1, hop))
        state.frames, state.cache["overlap"] = end, samples[count : count + hop]
        return samples[:count]

    def decode_window(self, codes: Tensor) -> Tensor:
        samples: Tensor = self._model.decode(audio_codes=codes.T[None].to(self._device)).audio_values
        return samples.flatten().float().cpu()
