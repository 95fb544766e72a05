"""The Llama family's decoder: Llama, SmolLM2, Qwen2 and Qwen3, alone or in a multimodal checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foretell.api.errors import ModelError, OptionError
from foretell.kernels import Activation, Backend, Linear, LinearWeights, Norm, Rounding, TreeBatch
from foretell.kernels.native.rounding import single_threaded
from foretell.kernels.torch.decoder import DecoderLayer, DecoderShape
from foretell.models.cache import KVCache, KVPool
from foretell.models.checkpoint import Checkpoint
from foretell.models.graphs import GraphedLayers
from foretell.models.rope import RotaryEmbedding, interleave, scaled_inverse_frequencies
from foretell.models.smoothquant import smooth_mlp, smooth_norm
from foretell.models.target import Output
from foretell.models.weight_cache import cached_linear

MODEL_TYPES = ("llama", "qwen2", "qwen3")

_PREFIXES = ("model.", "model.text_model.", "model.language_model.", "language_model.model.")
_LM_HEAD_KEYS = ("lm_head.weight", "language_model.lm_head.weight")
_CALIBRATION_TOKENS = 32
_LLAMA_DEFAULTS = {
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "max_position_embeddings": 2048,
}
"""Those of transformers, which leaves them out of a `text_config`."""


@dataclass(frozen=True, eq=False)
class LlamaConfig:
    num_layers: int
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    rms_norm_eps: float
    qk_norm: bool
    """Whether each head's queries and keys have an RMS norm, as in Qwen3."""
    inv_freq: Tensor
    max_positions: int
    sliding_window: int | None
    """It changes nothing until a sequence outgrows it, and a longer one is refused."""
    end_tokens: tuple[int, ...]
    prefix: str
    """What the names of the decoder's tensors start with."""
    lm_head_key: str

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "LlamaConfig":
        config, name = checkpoint.config.get("text_config") or checkpoint.config, checkpoint.name
        if (model_type := config.get("model_type")) not in MODEL_TYPES:
            supported = ", ".join(MODEL_TYPES)
            raise ModelError(
                f"the decoder of {name} has model_type {model_type!r}; supported are {supported}"
            )
        if model_type == "llama" and "text_config" in checkpoint.config:
            config = _LLAMA_DEFAULTS | config
        if quantization := checkpoint.config.get("quantization_config") or config.get("quantization_config"):
            method = quantization.get("quant_method", "an unnamed method")
            raise ModelError(f"{name} is quantised with {method}; use the checkpoint that it was made from")
        if config.get("hidden_act", "silu") not in ("silu", "swish"):
            raise ModelError(f"{name} has the activation {config['hidden_act']!r}; only silu is supported")
        prefix = next((p for p in _PREFIXES if f"{p}embed_tokens.weight" in checkpoint), None)
        if prefix is None:
            raise ModelError(f"{name} has no embed_tokens.weight under any of {', '.join(_PREFIXES)}")
        lm_head_key = next((key for key in _LM_HEAD_KEYS if key in checkpoint), None)
        tied = config.get("tie_word_embeddings") or checkpoint.config.get("tie_word_embeddings")
        if lm_head_key is None and not tied:
            raise ModelError(f"{name} has no lm_head.weight, and does not tie it to the embeddings")
        eos = config.get("eos_token_id")
        if checkpoint.has("generation_config.json"):
            eos = checkpoint.json("generation_config.json").get("eos_token_id", eos)
        try:
            head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
            return cls(
                num_layers=config["num_hidden_layers"],
                hidden_size=config["hidden_size"],
                num_heads=config["num_attention_heads"],
                num_kv_heads=config.get("num_key_value_heads") or config["num_attention_heads"],
                head_dim=head_dim,
                vocab_size=len(checkpoint[f"{prefix}embed_tokens.weight"]),
                rms_norm_eps=config.get("rms_norm_eps", 1e-6),
                qk_norm=model_type == "qwen3",
                inv_freq=scaled_inverse_frequencies(config, head_dim, name),
                max_positions=config["max_position_embeddings"],
                sliding_window=config.get("sliding_window") if _has_sliding_layers(config) else None,
                end_tokens=(eos,) if isinstance(eos, int) else tuple(eos or ()),
                prefix=prefix,
                lm_head_key=lm_head_key or f"{prefix}embed_tokens.weight",
            )
        except KeyError as error:
            raise ModelError(f"config.json of {name} lacks {error}") from error

    def rotary_embedding(self, max_positions: int, device: torch.device) -> RotaryEmbedding:
        return RotaryEmbedding(self.inv_freq, max_positions, self.num_heads, self.num_kv_heads, device)


def _has_sliding_layers(config: dict[str, Any]) -> bool:
    if layer_types := config.get("layer_types"):
        return "sliding_attention" in layer_types
    first = config.get("max_window_layers", 0)
    return bool(config.get("use_sliding_window") and first < config["num_hidden_layers"])


class _LayerWeights(NamedTuple):
    qkv_proj: LinearWeights
    o_proj: LinearWeights
    gate_up_proj: LinearWeights
    down_proj: LinearWeights

    @classmethod
    def load(cls, checkpoint: Checkpoint, config: LlamaConfig, layer: int) -> "_LayerWeights":
        prefix = f"{config.prefix}layers.{layer}."

        def read(key: str) -> Tensor:
            tensor = checkpoint[prefix + key]
            if not tensor.is_floating_point() or tensor.element_size() < 2:
                raise ModelError(f"{prefix}{key} of {checkpoint.name} is quantised to {tensor.dtype}")
            rotated = key.startswith(("self_attn.q_", "self_attn.k_"))
            return interleave(tensor, config.head_dim) if rotated else tensor

        def fuse(*names: str, norm: str | None = None, activation: Activation | None = None) -> LinearWeights:
            has_bias = f"{prefix}{names[0]}.bias" in checkpoint
            return LinearWeights(
                torch.cat([read(f"{name}.weight") for name in names]),
                torch.cat([read(f"{name}.bias") for name in names]) if has_bias else None,
                None if norm is None else Norm(read(f"{norm}.weight"), None, config.rms_norm_eps),
                activation,
            )

        return cls(
            fuse("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", norm="input_layernorm"),
            fuse("self_attn.o_proj"),
            fuse("mlp.gate_proj", "mlp.up_proj", norm="post_attention_layernorm", activation="swiglu"),
            fuse("mlp.down_proj"),
        )


def _load_qk_norm(checkpoint: Checkpoint, config: LlamaConfig, layer: int) -> Tensor | None:
    """[num_heads + num_kv_heads, head_dim]: the weight of the queries' norm, then that of the keys'."""
    if not config.qk_norm:
        return None
    names = (f"{config.prefix}layers.{layer}.self_attn.{x}_norm.weight" for x in "qk")
    q_norm, k_norm = (interleave(checkpoint[name], config.head_dim) for name in names)
    return torch.stack([q_norm] * config.num_heads + [k_norm] * config.num_kv_heads)


def _decoder_layer(
    linears: Sequence[Linear], qk_norm: Tensor | None, config: LlamaConfig, backend: Backend
) -> DecoderLayer:
    shape = DecoderShape(config.num_heads, config.num_kv_heads, config.head_dim, config.rms_norm_eps)
    qkv, out, gate_up, down = linears
    return DecoderLayer(shape, qkv, out, gate_up, down, None if qk_norm is None else backend.place(qk_norm))


class _RecordedLinear:
    """A layer that keeps its last input."""

    def __init__(self, backend: Backend, weights: LinearWeights) -> None:
        self._weights, self._linear = weights, backend.linear(*weights)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        self._x = x
        return self._linear(x, residual)

    def with_samples(self) -> LinearWeights:
        """The layer with block scales, to be rounded for that input."""
        x, norm = self._x, self._weights.norm
        samples = x if norm is None else norm.to(x.device, x.dtype)(x)
        return self._weights._replace(rounding=Rounding(block_scales=True, samples=samples))


class _Calibrator:
    """Runs a few tokens through each layer in fp32 as it is loaded, to find SmoothQuant's scales."""

    def __init__(self, config: LlamaConfig, embeddings: Tensor, tokens: Sequence[int]) -> None:
        """Given `tokens`, it also sets each layer's `Rounding`."""
        self._precise = bool(tokens)
        # Tokenizers number the common tokens first.
        tokens = tokens or [
            (300 + 977 * i) % min(config.vocab_size, 3000) for i in range(_CALIBRATION_TOKENS)
        ]
        device, length = embeddings.device, len(tokens)
        self._config, self._backend = config, Backend(device, "fp32", 1)
        self._x = embeddings[list(tokens)].float()
        self._batch = TreeBatch([range(-1, length - 1)], [0], [0], device)
        self._freqs_cis = config.rotary_embedding(length, device).freqs_cis(self._batch.positions)
        self._kv_cache = torch.empty(2, config.num_kv_heads, length, config.head_dim)

    @single_threaded()
    def smooth_layer(self, weights: _LayerWeights, qk_norm: Tensor | None) -> _LayerWeights:
        """Call it for each layer in order."""
        if self._precise:  # smoothing would otherwise round them to the checkpoint's type again
            weights = _LayerWeights(*(each._replace(weight=each.weight.float()) for each in weights))
        linears = [_RecordedLinear(self._backend, linear) for linear in weights]
        layer, x = _decoder_layer(linears, qk_norm, self._config, self._backend), self._x
        attended, _ = layer.attend(
            self._backend.tree_attention, x, self._freqs_cis, self._kv_cache, self._batch
        )
        gated = layer.gate_up_proj(attended)
        self._x = layer.down_proj(gated, attended)
        if self._precise:
            weights = _LayerWeights(*(linear.with_samples() for linear in linears))
        gate_up, down = smooth_mlp(smooth_norm(weights.gate_up_proj, attended), weights.down_proj, gated)
        return weights._replace(
            qkv_proj=smooth_norm(weights.qkv_proj, x), gate_up_proj=gate_up, down_proj=down
        )

    @single_threaded()
    def smooth_lm_head(self, lm_head: LinearWeights) -> LinearWeights:
        if self._precise:
            lm_head = lm_head._replace(weight=lm_head.weight.float(), rounding=Rounding(rescore=True))
        return smooth_norm(lm_head, self._x)


class _WeightReader:
    """Reads layers in order, on demand: those in the weight cache need neither reading nor calibration."""

    def __init__(self, checkpoint: Checkpoint, config: LlamaConfig, calibrator: _Calibrator | None) -> None:
        self._checkpoint, self._config, self._calibrator = checkpoint, config, calibrator
        self._layer = -1

    def linear(self, layer: int, part: int) -> LinearWeights:
        self._advance(layer)
        return self._weights[part]

    def lm_head(self, tokens: Tensor | None) -> LinearWeights:
        checkpoint, config = self._checkpoint, self._config
        self._advance(config.num_layers - 1)
        norm = Norm(checkpoint[f"{config.prefix}norm.weight"], None, config.rms_norm_eps)
        weight = checkpoint[config.lm_head_key]
        head = LinearWeights(weight if tokens is None else weight[tokens], norm=norm)
        return self._calibrator.smooth_lm_head(head) if self._calibrator else head

    def _advance(self, layer: int) -> None:
        while self._layer < layer:
            self._layer += 1
            source = self._checkpoint, self._config, self._layer
            self._weights = _LayerWeights.load(*source)
            if self._calibrator:
                self._weights = self._calibrator.smooth_layer(self._weights, _load_qk_norm(*source))


@dataclass(frozen=True, eq=False)
class LlamaState:
    cache: KVCache
    embeddings: dict[int, Tensor] = field(default_factory=dict)
    """By first position, [length, hidden_size] inputs that replace prompt tokens, such as an image's."""
    position_embeddings: Tensor | None = None
    """[positions, hidden_size]: learned positions that are added to the inputs, besides the rotary ones."""


class Llama:
    """A `Target` for the decode loop."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        kv_rows: int,
        head_tokens: Sequence[Tensor] = (),
        calibration: Sequence[int] = (),
    ) -> None:
        """`head_tokens` lists the tokens of each of `lm_heads`. By default, one head has all tokens.

        `calibration` is a typical sequence of tokens. With it, int8 layers get block scales and are rounded
        for those tokens, and the top logits are rescored. That is a little slower, and far closer to fp32.
        """
        self.config = config = LlamaConfig.from_checkpoint(checkpoint)
        self.aux_layers: Sequence[int] = ()
        """The layers whose hidden states are a pass's `features`, as [nodes, aux_layers, hidden_size]."""
        self.backend = backend
        self.pool = KVPool(backend, config.num_layers, config.num_kv_heads, config.head_dim, kv_rows)
        self._rope = config.rotary_embedding(min(config.max_positions, kv_rows), backend.device)
        # Left in the checkpoint's type, so that on a CPU only the rows that are looked up take memory.
        self._embed_tokens = checkpoint[f"{config.prefix}embed_tokens.weight"].to(backend.device)
        calibrator = (
            _Calibrator(config, self._embed_tokens, calibration) if backend.precision == "int8" else None
        )
        reader = _WeightReader(checkpoint, config, calibrator)

        def linear(key: object, read: Callable[[], LinearWeights]) -> Linear:
            return cached_linear(checkpoint, backend, (key, *calibration), read)

        layers = []
        for index in range(config.num_layers):
            parts = enumerate(_LayerWeights._fields)
            linears = [linear((index, name), partial(reader.linear, index, part)) for part, name in parts]
            qk_norm = _load_qk_norm(checkpoint, config, index)
            layers.append(_decoder_layer(linears, qk_norm, config, backend))
        self._decoder = backend.decoder(layers)
        heads: Sequence[Tensor | None] = head_tokens or [None]
        self.lm_heads = [linear(("lm_head", ids), partial(reader.lm_head, ids)) for ids in heads]
        self._graphs: GraphedLayers | None = None

    def prepare(self) -> None:
        """Ready a GPU for many streams: compile the kernels, size the KV pool and capture any CUDA graphs."""
        backend, config = self.backend, self.config
        backend.compile_kernels(config.num_heads, config.num_kv_heads, config.head_dim)
        self.pool.fit_free_memory(config.max_positions)
        if backend.uses_graphs:
            self._graphs = GraphedLayers(self._forward_layers, backend.place(self._embed_tokens[:0]))

    def reserve(self, rows: int, on_demand: bool = False) -> LlamaState:
        """Reserve KV rows for a prompt and its output. Rows beyond those let the last drafts branch.

        With `on_demand`, `rows` is only a limit, and the engine allocates rows as they are used.
        """
        context, window = self.config.max_positions, self.config.sliding_window
        if rows > context:
            raise OptionError(f"the request needs {rows} positions, and the model's context is {context}")
        if window is not None and rows > window:
            raise OptionError(
                f"the request needs {rows} positions; attention past the model's sliding window "
                f"of {window} is not supported"
            )
        return LlamaState(self.pool.reserve(rows, on_demand))

    def release(self, state: LlamaState) -> None:
        self.pool.release(state.cache)

    def embed(self, tokens: Tensor) -> Tensor:
        """[tokens, hidden_size]"""
        return self.backend.place(self._embed_tokens.index_select(0, tokens))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_heads[0](hidden)

    def mean_attention(self, cache: KVCache, queries: Tensor) -> Tensor:
        """[length]: the last layer's mean attention to each cached row, from the newest rows' `queries`."""
        keys = self.pool.layers[-1][0].narrow(1, cache.start, cache.length).float()
        grouped = torch.unflatten(queries.float(), 1, (len(keys), -1))  # [queries, kv_heads, group, head_dim]
        scores = torch.einsum("nkgd,kld->kgnl", grouped, keys) / self.config.head_dim**0.5
        future = torch.ones_like(scores[0, 0], dtype=torch.bool).triu(cache.length - len(queries) + 1)
        return torch.softmax(scores.masked_fill(future, -torch.inf), -1).mean((0, 1, 2))

    def forward(self, states: Sequence[LlamaState], tokens: Tensor, batch: TreeBatch) -> Output:
        """The hidden states are those before the final norm."""
        x = self.embed(tokens)  # [nodes, hidden_size]
        for state, span in zip(states, batch.spans, strict=True):
            for position, rows in state.embeddings.items():
                # A prompt is a chain at the head of its tree, so its node `i` is at `prefix_len + i`.
                node = position - span.prefix_len
                first, end = max(node, 0), min(node + len(rows), span.num_nodes)
                if first < end:
                    x[span.node_start + first : span.node_start + end] = rows[first - node : end - node]
            if state.position_embeddings is not None:
                nodes = span.node_slice
                x[nodes] += state.position_embeddings.index_select(0, batch.positions[nodes])
        return (self._graphs or self._forward_layers)(x, batch)

    def _forward_layers(self, x: Tensor, batch: TreeBatch) -> Output:
        freqs_cis = self._rope.freqs_cis(batch.positions)
        return Output(*self._decoder(x, freqs_cis, self.pool.tensor, batch, self.aux_layers))
