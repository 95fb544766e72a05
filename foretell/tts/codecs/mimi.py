"""Mimi's decoder. It is causal, so a stream that carries each layer's past gives the sound of the whole.

Activations are [time, channels]. Each convolution is then a linear layer over a window of rows.
"""

from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor
from torch.nn.functional import elu, scaled_dot_product_attention

from foretell.api.errors import ModelError
from foretell.kernels import Backend, Linear, Norm
from foretell.models.checkpoint import Checkpoint
from foretell.models.rope import compute_freqs_cis, inverse_frequencies, rotate_halves

MIMI = "kyutai/mimi"

_ASSUMED = {"use_causal_conv": True, "num_residual_layers": 1, "use_conv_shortcut": False}
_CODEBOOKS = 32  # the published configuration leaves it to transformers' default
_EXACT_BELOW = 256  # channels. Rounding in the last, narrow layers would be heard as hiss.

Past = dict[object, Tensor]
"""By layer, what it keeps of earlier frames."""


def _with_past(past: Past, layer: object, x: Tensor, rows: int) -> Tensor:
    """`x` after the `rows` before it, which are silence at the start."""
    joined = torch.cat([past[layer] if layer in past else x.new_zeros(rows, x.shape[1]), x])
    past[layer] = joined[len(x) :]
    return joined


@dataclass(frozen=True, eq=False)
class _Convolution:
    linear: Linear
    window: int
    channels: int

    def __call__(self, x: Tensor, past: Past) -> Tensor:
        rows, width = x.shape
        joined = _with_past(past, self, x, self.window - 1) if self.window > 1 else x
        return self.linear(joined.as_strided((rows, self.window * width), (width, 1))).view(-1, self.channels)


class _Block:
    def __init__(self, checkpoint: Checkpoint, number: int, backend: Backend) -> None:
        config = checkpoint.config
        self._heads, self._window = config["num_attention_heads"], config["sliding_window"]

        def read(key: str) -> Tensor:
            return checkpoint[f"decoder_transformer.layers.{number}.{key}"]

        def norm(name: str) -> Norm:
            return Norm(read(f"{name}.weight"), read(f"{name}.bias"), config["norm_eps"])

        qkv = torch.cat([read(f"self_attn.{part}_proj.weight") for part in "qkv"])
        self._qkv = backend.linear(qkv, norm=norm("input_layernorm"))
        self._out = backend.linear(
            read("self_attn.o_proj.weight") * read("self_attn_layer_scale.scale")[:, None]
        )
        self._up = backend.linear(read("mlp.fc1.weight"), None, norm("post_attention_layernorm"), "gelu")
        self._down = backend.linear(read("mlp.fc2.weight") * read("mlp_layer_scale.scale")[:, None])

    def __call__(self, x: Tensor, freqs_cis: Tensor, past: Past) -> Tensor:
        qkv = self._qkv(x).view(len(x), 3, self._heads, -1).permute(1, 2, 0, 3)  # [3, heads, time, size]
        qkv[:2] = rotate_halves(qkv[:2], freqs_cis)
        kv = torch.cat([past[self], qkv[1:]], 2) if self in past else qkv[1:]
        past[self], earlier = kv[:, :, 1 - self._window :], kv.shape[2] - len(x)
        seen = (
            x.new_ones(len(x), kv.shape[2], dtype=torch.bool).tril(earlier).triu(earlier + 1 - self._window)
        )
        attended = scaled_dot_product_attention(qkv[:1], kv[:1], kv[1:], seen)[0]
        x = self._out(attended.transpose(0, 1).reshape(len(x), -1), x)
        return self._down(self._up(x), x)


def code_vectors(checkpoint: Checkpoint, slots: int) -> Tensor:
    """fp32 [slots, size, width]: what each code adds to a frame."""
    config, vectors = checkpoint.config, []
    if slots > (books := config.get("num_quantizers", _CODEBOOKS)):
        raise ModelError(f"{checkpoint.name} has only {books} codebooks")
    for slot in range(slots):
        acoustic = slot - config["num_semantic_quantizers"]
        name = f"quantizer.{'semantic' if acoustic < 0 else 'acoustic'}_residual_vector_quantizer"
        book = f"{name}.layers.{slot if acoustic < 0 else acoustic}.codebook"
        means = checkpoint[f"{book}.embed_sum"] / checkpoint[f"{book}.cluster_usage"].clamp_min(1e-5)[:, None]
        vectors.append(means @ checkpoint[f"{name}.output_proj.weight"][:, :, 0].T)
    return torch.stack(vectors).float()


class Mimi:
    first_frames = 2

    def __init__(self, checkpoint: Checkpoint, slots: int, backend: Backend) -> None:
        config = checkpoint.config
        if odd := [key for key, value in _ASSUMED.items() if config.get(key, value) != value]:
            raise ModelError(f"{checkpoint.name} sets {odd[0]} in a way that is not supported")
        ratios = config["upsampling_ratios"]
        self.sample_rate: int = config["sampling_rate"]
        self.frame_samples, self.size = 2 * prod(ratios), int(config["codebook_size"])
        self._backend = backend
        self._vectors = backend.place(code_vectors(checkpoint, slots))
        self._upsample = backend.place(checkpoint["upsample.conv.weight"][:, 0].T)  # [4, width]
        self._blocks = [_Block(checkpoint, n, backend) for n in range(config["num_hidden_layers"])]
        size, theta = config["head_dim"], (config.get("rope_parameters") or config)["rope_theta"]
        self._inv_freq = inverse_frequencies(size, theta)
        exact = Backend(backend.device, "fp32", backend.threads) if backend.precision == "int8" else backend

        def convolution(name: str, stride: int = 0) -> _Convolution:
            """With a stride it is transposed: each row and the one before it make `stride` rows."""
            weight, bias = (checkpoint[f"decoder.layers.{name}.conv.{part}"] for part in ("weight", "bias"))
            if stride:
                rows = torch.unflatten(weight, 2, (2, stride)).flip(2).permute(3, 1, 2, 0).flatten(0, 1)
            else:
                rows = weight.transpose(1, 2)
            kernels = backend if rows.shape[2] >= _EXACT_BELOW else exact
            linear = kernels.linear(rows.flatten(1).contiguous(), bias.repeat(stride or 1))
            return _Convolution(linear, rows.shape[1], len(bias))

        self._first, self._last = convolution("0"), convolution(f"{3 * len(ratios) + 2}")
        self._stages = [
            (convolution(f"{3 * n + 2}", ratio), *(convolution(f"{3 * n + 3}.block.{i}") for i in (1, 3)))
            for n, ratio in enumerate(ratios)
        ]

    def start(self) -> "_Decoding":
        return _Decoding(self)

    def decode(self, codes: Tensor, done: int, past: Past) -> Tensor:
        """`done` frames came before these."""
        x = self._vectors[torch.arange(codes.shape[1]), codes].sum(1)
        joined = _with_past(past, self, x, 1)[:, None]
        x = (joined[1:] * self._upsample[:2] + joined[:-1] * self._upsample[2:]).flatten(0, 1).contiguous()
        freqs_cis = compute_freqs_cis(self._inv_freq, torch.arange(len(x)) + 2 * done).to(x.device)
        for block in self._blocks:
            x = block(x, freqs_cis, past)
        x = self._first(x, past)
        for stretch, narrow, widen in self._stages:
            x = stretch(elu(x), past)
            x = widen(elu(narrow(elu(x), past)), past).add_(x)
        return self._last(elu(x), past)[:, 0].float().cpu()


class _Decoding:
    def __init__(self, mimi: Mimi) -> None:
        self._mimi, self._done, self._past = mimi, 0, Past()

    def push(self, codes: Tensor, *, last: bool) -> Tensor:
        if not len(codes):
            return torch.empty(0)
        samples = self._mimi.decode(codes, self._done, self._past)
        self._done += len(codes)
        return samples
