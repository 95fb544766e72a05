"""Whisper's decoder as a target for the decode loop."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from foretell.kernels import Backend, Norm, TreeBatch
from foretell.models.cache import KVCache, KVPool
from foretell.models.checkpoint import Checkpoint
from foretell.models.target import Output
from foretell.models.whisper.config import WhisperConfig
from foretell.models.whisper.layers import Block, read_linear, read_norm


@dataclass(eq=False)
class WhisperState:
    """One reservation in parts, so that a stream never holds some of what it needs and waits."""

    reservation: KVCache
    audio: KVCache
    """Cross-attention's keys and values."""
    cache: KVCache
    spare: KVCache
    """For the beams of a search."""
    encoded: Tensor = field(default_factory=Tensor)
    """[positions, width]: the encoder's output before its last norm, for a drafter to read."""


def read_head(checkpoint: Checkpoint) -> tuple[Tensor, Norm]:
    """The output embeddings, and the norm before them."""
    name = "proj_out" if "proj_out.weight" in checkpoint else "model.decoder.embed_tokens"
    return checkpoint[f"{name}.weight"], read_norm(checkpoint, "model.decoder.layer_norm")


class _DecoderBlock(Block):
    def __init__(self, checkpoint: Checkpoint, backend: Backend, name: str) -> None:
        super().__init__(checkpoint, backend, name)
        cross = f"{name}.encoder_attn"
        norm = read_norm(checkpoint, f"{cross}_layer_norm")
        self.cross_q = read_linear(checkpoint, backend, f"{cross}.q_proj", norm=norm)
        norm = read_norm(checkpoint, "model.encoder.layer_norm")
        self.cross_kv = read_linear(checkpoint, backend, f"{cross}.k_proj", f"{cross}.v_proj", norm=norm)
        self.cross_out = read_linear(checkpoint, backend, f"{cross}.out_proj")


class WhisperDecoder:
    def __init__(
        self, checkpoint: Checkpoint, config: WhisperConfig, backend: Backend, end_token: int, kv_rows: int
    ) -> None:
        self.backend = backend
        self.heads = heads = config.decoder_heads
        self.pool = KVPool(backend, config.decoder_layers, heads, config.width // heads, kv_rows)
        self.key_bias = torch.zeros(kv_rows, device=backend.device)
        self.positions = backend.place(checkpoint["model.decoder.embed_positions.weight"])
        self._read_vocabulary(checkpoint, config, end_token)  # first: it needs the most memory while it loads
        self.blocks = [
            _DecoderBlock(checkpoint, backend, f"model.decoder.layers.{i}")
            for i in range(config.decoder_layers)
        ]
        self._alignment_heads = config.alignment_heads
        self._alignment_layers = sorted({layer for layer, _ in config.alignment_heads})

    def _read_vocabulary(self, checkpoint: Checkpoint, config: WhisperConfig, end_token: int) -> None:
        backend = self.backend
        embeddings = checkpoint["model.decoder.embed_tokens.weight"]
        # Whisper was trained in fp16, so beside int8 layers the smaller table loses nothing.
        self.embeddings = embeddings.half() if backend.precision == "int8" else backend.place(embeddings)

        # Text ends at `end_token`. Languages, tasks and timestamps follow it, and have a head of their own.
        head, norm = read_head(checkpoint)
        banned = torch.zeros(end_token + 1)
        banned[[token for token in config.suppressed if token < end_token]] = -torch.inf
        self._text_head = backend.linear(head[: end_token + 1], banned, norm)
        self.special_logits = backend.linear(head[end_token + 1 :], None, norm)

    def reserve(self, audio_rows: int, text_rows: int, spare_rows: int = 0) -> WhisperState:
        whole = self.pool.reserve(audio_rows + text_rows + spare_rows)
        audio, text = KVCache(whole.start, audio_rows), KVCache(whole.start + audio_rows, text_rows)
        return WhisperState(whole, audio, text, KVCache(text.start + text_rows, spare_rows))

    def release(self, state: WhisperState) -> None:
        self.pool.release(state.reservation)

    def listen(self, state: WhisperState, encoded: Tensor, key_bias: Tensor) -> None:
        """Store the keys and values through which `state` hears the encoder's output."""
        state.encoded = encoded
        state.audio.length = length = len(encoded)
        rows = slice(state.audio.start, state.audio.start + length)
        self.key_bias[rows] = key_bias
        for block, cache in zip(self.blocks, self.pool.layers, strict=True):
            cache[:, :, rows] = block.cross_kv(encoded).view(length, 2, self.heads, -1).permute(1, 2, 0, 3)

    def verify(self, states: Sequence[WhisperState], tokens: Tensor, batch: TreeBatch) -> Output:
        """The features are cross-attention's queries in the layers that have alignment heads."""
        backend, nodes, heads = self.backend, batch.num_nodes, self.heads
        audio = TreeBatch(
            batch.trees, [s.audio.start for s in states], [s.audio.length for s in states], batch.device
        )
        x = self.positions.index_select(0, batch.positions).add_(self.embeddings.index_select(0, tokens))
        queries = []
        for block, cache in zip(self.blocks, self.pool.layers, strict=True):
            q, k, v = block.qkv(x).view(nodes, 3, heads, -1).unbind(1)
            x = block.out(backend.tree_attention(q, k, v, cache, batch), x)
            q = block.cross_q(x).view(nodes, heads, -1)
            x = block.cross_out(backend.cross_attention(q, cache, audio, self.key_bias), x)
            x = block.down(block.up(x), x)
            queries.append(q)
        return Output(x, torch.stack([queries[layer] for layer in self._alignment_layers], dim=1))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._text_head(hidden)

    def alignment(self, state: WhisperState, features: Tensor, positions: int) -> Tensor:
        """fp32 [heads, tokens, positions]: where in the audio the alignment heads looked."""
        rows = slice(state.audio.start, state.audio.start + positions)
        slots = [self._alignment_layers.index(layer) for layer, _ in self._alignment_heads]
        queries = features[:, slots, [head for _, head in self._alignment_heads]].transpose(0, 1).float()
        keys = torch.stack([self.pool.tensor[layer, 0, head, rows] for layer, head in self._alignment_heads])
        return torch.softmax(queries * queries.shape[2] ** -0.5 @ keys.float().mT, -1).cpu()
