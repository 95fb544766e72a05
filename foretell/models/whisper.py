"""Whisper's encoder and decoder, for checkpoints in the layout of transformers."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from foretell.api.errors import ModelError
from foretell.kernels import Backend, LinearWeights, Norm, TreeBatch
from foretell.models.cache import KVCache, KVPool
from foretell.models.checkpoint import Checkpoint
from foretell.models.graphs import GraphedLayers
from foretell.models.layers import Loader, TransformerBlock, conv1d, im2col
from foretell.models.target import Output
from foretell.models.weight_cache import cached_linear

MAX_SOURCE_POSITIONS = 1500
"""The encoder's 30 s window, at two mel frames a position."""

_MULTILINGUAL_VOCAB = 51865
_TURBO_SHAPE = (128, 32, 4)  # mel bins, encoder layers and decoder layers
# On a CPU a larger batch is no faster, and would make urgent work wait longer for a layer to end.
_BATCH_POSITIONS = {"cpu": 800, "cuda": 24_000}


@dataclass(frozen=True)
class WhisperConfig:
    is_multilingual: bool
    num_mel_bins: int
    d_model: int
    encoder_layers: int
    encoder_heads: int
    decoder_layers: int
    decoder_heads: int
    max_target_positions: int
    is_turbo: bool
    """Whether it has the name or the shape of whisper-large-v3-turbo."""
    alignment_heads: tuple[tuple[int, int], ...]
    """(layer, head) of each cross-attention head that tracks the position in the audio."""
    suppress_tokens: tuple[int, ...]
    begin_suppress_tokens: tuple[int, ...]

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "WhisperConfig":
        config, name = checkpoint.config, checkpoint.name
        if config.get("model_type") != "whisper":
            raise ModelError(
                f"{name} is not a Whisper checkpoint in the layout of transformers "
                f"(its model_type is {config.get('model_type')!r})"
            )
        if checkpoint.has("generation_config.json"):
            config = config | checkpoint.json("generation_config.json")
        try:
            layers, heads = config["decoder_layers"], config["decoder_attention_heads"]
            # Distilled checkpoints may list their teacher's heads. Whisper's own default is the upper half.
            aligned = [(layer, head) for layer, head in config.get("alignment_heads") or []]
            if not aligned or any(layer >= layers or head >= heads for layer, head in aligned):
                aligned = [(layer, head) for layer in range(layers // 2, layers) for head in range(heads)]
            shape = (*checkpoint["model.encoder.conv1.weight"].shape, config["max_source_positions"])
            if shape != (config["d_model"], config["num_mel_bins"], 3, MAX_SOURCE_POSITIONS):
                raise ModelError(f"config.json of {name} does not match its weights or Whisper's window")
            return cls(
                is_multilingual=config.get("is_multilingual", config["vocab_size"] >= _MULTILINGUAL_VOCAB),
                num_mel_bins=config["num_mel_bins"],
                d_model=config["d_model"],
                encoder_layers=config["encoder_layers"],
                encoder_heads=config["encoder_attention_heads"],
                decoder_layers=layers,
                decoder_heads=heads,
                max_target_positions=config["max_target_positions"],
                is_turbo="large-v3-turbo" in name.lower()
                or (config["num_mel_bins"], config["encoder_layers"], layers) == _TURBO_SHAPE,
                alignment_heads=tuple(sorted(aligned)),
                suppress_tokens=tuple(config.get("suppress_tokens") or ()),
                begin_suppress_tokens=tuple(config.get("begin_suppress_tokens") or ()),
            )
        except KeyError as error:
            raise ModelError(f"config.json of {name} lacks {error}") from error


def _load_block(layer: Loader, num_heads: int) -> TransformerBlock:
    return TransformerBlock(
        num_heads,
        layer.linear(*(f"self_attn.{x}_proj" for x in "qkv"), norm=layer.norm("self_attn_layer_norm")),
        layer.linear("self_attn.out_proj"),
        layer.linear("fc1", norm=layer.norm("final_layer_norm"), activation="gelu"),
        layer.linear("fc2"),
    )


@dataclass(frozen=True, eq=False)
class Window:
    """The positions to encode: all of the 30 s window, or a weighted sample of it."""

    frames: int
    """The number of mel frames that the convolutions read."""
    sources: Tensor
    """[length]: the row of the convolutions' output that each position takes."""
    positions: Tensor
    """[length]"""
    key_bias: Tensor
    """fp32 [length]: the log of the number of positions that each one stands for in attention."""


class EncoderInput(NamedTuple):
    mel: Tensor
    """[frames, mel bins]"""
    window: Window
    past_kv: Sequence[Tensor] = ()
    """For each layer, [positions, 2, heads, head_dim]: the keys and values of audio before the window."""


class EncoderOutput(NamedTuple):
    hidden: Tensor
    """[length, d_model], before the final norm."""
    kv: list[Tensor]
    """`past_kv` followed by the window's own keys and values. It is empty if there was no `past_kv`."""


class WhisperEncoder:
    """An `Encoder` for the engine. A batch's rows are packed, and only a GPU's attention pads them."""

    def __init__(self, checkpoint: Checkpoint, config: WhisperConfig, backend: Backend) -> None:
        self.backend, loader = backend, Loader(checkpoint, backend, "model.encoder.")
        self._conv1 = conv1d(backend, loader["conv1.weight"], loader["conv1.bias"], "gelu")
        self._conv2 = conv1d(backend, loader["conv2.weight"], loader["conv2.bias"], "gelu")
        self._embed_positions = backend.place(loader["embed_positions.weight"])
        layers = (loader.submodule(f"layers.{i}") for i in range(config.encoder_layers))
        self._blocks = [_load_block(layer, config.encoder_heads) for layer in layers]
        self.batch_frames = _BATCH_POSITIONS[backend.device.type]
        shape = (0, 2, config.encoder_heads, config.d_model // config.encoder_heads)
        self.empty_kv = [backend.place(torch.empty(shape))] * config.encoder_layers
        """The `past_kv` of an utterance's start."""

    def encode(self, inputs: Sequence[EncoderInput]) -> Generator[None, None, list[EncoderOutput]]:
        x, device = torch.cat([self._embed(input) for input in inputs]), self.backend.device
        lengths = [len(input.window.positions) for input in inputs]
        biases = [pad(i.window.key_bias, (len(i.past_kv[0]) if i.past_kv else 0, 0)) for i in inputs]
        attend = self.backend.encoder_attention(
            lengths, [bias.to(device, non_blocking=True) for bias in biases]
        )
        kvs: list[list[Tensor]] = [[] for _ in inputs]
        for layer, block in enumerate(self._blocks):
            if layer:
                yield
            packed = block.qkv_proj(x).view(len(x), 3, block.num_heads, -1)
            layer_kvs = [*packed[:, 1:].split_with_sizes(lengths)]
            for index, input in enumerate(inputs):
                if input.past_kv:
                    layer_kvs[index] = torch.cat([input.past_kv[layer], layer_kvs[index]])
                    kvs[index].append(layer_kvs[index])
            x = block.mlp(block.out_proj(attend(packed[:, 0], layer_kvs), x))
        return [*map(EncoderOutput, torch.split(x, lengths), kvs)]

    def _embed(self, input: EncoderInput) -> Tensor:
        x, window, device = self.backend.place(input.mel), input.window, self.backend.device
        for conv, stride in ((self._conv1, 1), (self._conv2, 2)):
            x = conv(im2col(pad(x, (0, 0, 1, 1)).contiguous(), 3, stride))
        x = x.index_select(0, window.sources.to(device, non_blocking=True))
        return x.add_(self._embed_positions.index_select(0, window.positions.to(device, non_blocking=True)))


@dataclass(eq=False)
class WhisperState:
    """One stream's KV rows. They are reserved together, so that it never holds some and waits for more."""

    reservation: KVCache
    cross_kv: KVCache
    cache: KVCache
    """Self-attention's keys and values."""
    beam_kv: KVCache
    """Rows that a beam search divides among its beams."""
    encoder_output: Tensor = field(default_factory=Tensor)
    """[positions, d_model], before the encoder's final norm. A drafter may read it."""


def load_lm_head(checkpoint: Checkpoint) -> tuple[Tensor, Norm]:
    """The output embeddings, and the norm before them."""
    name = "proj_out" if "proj_out.weight" in checkpoint else "model.decoder.embed_tokens"
    weight, bias = (checkpoint[f"model.decoder.layer_norm.{part}"] for part in ("weight", "bias"))
    return checkpoint[f"{name}.weight"], Norm(weight, bias, eps=1e-5)


class _DecoderLayer:
    def __init__(self, layer: Loader, num_heads: int, encoder_norm: Norm) -> None:
        self.block = _load_block(layer, num_heads)
        self.cross_q_proj = layer.linear("encoder_attn.q_proj", norm=layer.norm("encoder_attn_layer_norm"))
        self.cross_kv_proj = layer.linear("encoder_attn.k_proj", "encoder_attn.v_proj", norm=encoder_norm)
        self.cross_out_proj = layer.linear("encoder_attn.out_proj")


class WhisperDecoder:
    """A `Target` for the decode loop."""

    def __init__(
        self, checkpoint: Checkpoint, config: WhisperConfig, backend: Backend, end_token: int, kv_rows: int
    ) -> None:
        self.backend, loader = backend, Loader(checkpoint, backend, "model.")
        self._num_heads = num_heads = config.decoder_heads
        self.pool = KVPool(backend, config.decoder_layers, num_heads, config.d_model // num_heads, kv_rows)
        self._key_bias = torch.zeros(kv_rows, device=backend.device)
        self._embed_positions = backend.place(loader["decoder.embed_positions.weight"])
        self._load_embeddings(checkpoint, config, end_token)  # first: it needs the most memory while it loads
        self._layers = [
            _DecoderLayer(
                loader.submodule(f"decoder.layers.{i}"), num_heads, loader.norm("encoder.layer_norm")
            )
            for i in range(config.decoder_layers)
        ]
        self._alignment_heads = config.alignment_heads
        self._alignment_layers = sorted({layer for layer, _ in config.alignment_heads})
        self._graphs: GraphedLayers | None = None

    def prepare(self) -> None:
        """Ready a GPU for many streams: compile the kernels, size the KV pool and capture any CUDA graphs."""
        backend, (text_rows, d_model) = self.backend, self._embed_positions.shape
        heads = self._num_heads
        backend.compile_kernels(heads, heads, d_model // heads, cross_attention=True)
        self.pool.fit_free_memory(MAX_SOURCE_POSITIONS + text_rows)
        self._key_bias = self._key_bias.new_zeros(self.pool.rows)
        if backend.uses_graphs:
            self._graphs = GraphedLayers(self._forward_layers, self._embed_positions, num_batches=2)

    def _load_embeddings(self, checkpoint: Checkpoint, config: WhisperConfig, end_token: int) -> None:
        backend, embeddings = self.backend, checkpoint["model.decoder.embed_tokens.weight"]
        # Whisper was trained in fp16, so beside int8 layers the smaller table loses nothing.
        self._embed_tokens = embeddings.half() if backend.precision == "int8" else backend.place(embeddings)

        # Text ends at `end_token`. Languages, tasks and timestamps follow it, and have a head of their own.
        weight, norm = load_lm_head(checkpoint)
        suppress_bias = torch.zeros(end_token + 1)
        suppress_bias[[token for token in config.suppress_tokens if token < end_token]] = -torch.inf
        text_head = LinearWeights(weight[: end_token + 1], suppress_bias, norm)
        self._text_head = cached_linear(checkpoint, backend, ("text head", suppress_bias), lambda: text_head)
        self.special_logits = backend.linear(weight[end_token + 1 :], None, norm)

    def reserve(self, audio_rows: int, text_rows: int, beam_rows: int = 0) -> WhisperState:
        rows = self.pool.reserve(audio_rows + text_rows + beam_rows)
        cross_kv, cache = KVCache(rows.start, audio_rows), KVCache(rows.start + audio_rows, text_rows)
        return WhisperState(rows, cross_kv, cache, KVCache(cache.start + text_rows, beam_rows))

    def release(self, state: WhisperState) -> None:
        self.pool.release(state.reservation)

    def copy_rows(self, cache: KVCache, start: int, end: int) -> Tensor:
        """A copy of some of a cache's rows, which outlives its reservation."""
        return self.pool.tensor[:, :, :, cache.start + start : cache.start + end].clone()

    def restore_rows(self, cache: KVCache, pieces: Sequence[Tensor]) -> int:
        """Make a cache hold these copied rows, and return their number."""
        cache.length = 0
        for piece in pieces:
            self.pool.tensor.narrow(3, cache.start + cache.length, piece.shape[3]).copy_(piece)
            cache.length += piece.shape[3]
        return cache.length

    def set_cross_kv(
        self, state: WhisperState, encoder_output: Tensor, key_bias: Tensor, past: Sequence[Tensor] = ()
    ) -> None:
        """Project the encoder's output to every layer's cross-attention keys and values, and cache them.

        They go after the copied rows of `past`, which are for the audio before this output.
        """
        cache, length = state.cross_kv, len(encoder_output)
        start = cache.start + self.restore_rows(cache, past)
        state.encoder_output, rows = encoder_output, slice(start, start + length)
        self._key_bias[cache.start : start], self._key_bias[rows] = 0, key_bias
        cache.length += length
        for layer, kv_cache in zip(self._layers, self.pool.layers, strict=True):
            kv = layer.cross_kv_proj(encoder_output).view(length, 2, self._num_heads, -1)
            kv_cache[:, :, rows] = kv.permute(1, 2, 0, 3)

    def forward(self, states: Sequence[WhisperState], tokens: Tensor, batch: TreeBatch) -> Output:
        """The features are the cross-attention queries, [nodes, layers with alignment heads, heads, dim]."""
        starts, lengths = [s.cross_kv.start for s in states], [s.cross_kv.length for s in states]
        cross_batch = TreeBatch(batch.trees, starts, lengths, batch.device)
        x = self._embed_positions.index_select(0, batch.positions)  # [nodes, d_model]
        x += self._embed_tokens.index_select(0, tokens)
        return (self._graphs or self._forward_layers)(x, batch, cross_batch)

    def _forward_layers(self, x: Tensor, batch: TreeBatch, cross_batch: TreeBatch) -> Output:
        backend, queries = self.backend, []
        for layer, kv_cache in zip(self._layers, self.pool.layers, strict=True):
            x = layer.block.self_attention(x, partial(backend.tree_attention, kv_cache=kv_cache, batch=batch))
            q = layer.cross_q_proj(x).view(batch.num_nodes, self._num_heads, -1)
            x = layer.cross_out_proj(backend.cross_attention(q, kv_cache, cross_batch, self._key_bias), x)
            x = layer.block.mlp(x)
            queries.append(q)
        return Output(x, torch.stack([queries[layer] for layer in self._alignment_layers], dim=1))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._text_head(hidden)

    def alignment_weights(self, state: WhisperState, features: Tensor, positions: int) -> Tensor:
        """fp32 [alignment heads, tokens, positions]: cross-attention's weights, for word timestamps."""
        rows = slice(state.cross_kv.start, state.cross_kv.start + positions)
        layers = [self._alignment_layers.index(layer) for layer, _ in self._alignment_heads]
        queries = features[:, layers, [head for _, head in self._alignment_heads]].transpose(0, 1).float()
        keys = torch.stack([self.pool.tensor[layer, 0, head, rows] for layer, head in self._alignment_heads])
        return torch.softmax(queries * queries.shape[2] ** -0.5 @ keys.float().mT, -1).cpu()
