"""A Llama-family decoder as a target for the decode loop."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from foretell.api.errors import ModelError, OptionError
from foretell.kernels import Activation, Backend, Norm, TreeBatch
from foretell.models.cache import KVCache, KVPool
from foretell.models.checkpoint import Checkpoint
from foretell.models.llama.config import LlamaConfig
from foretell.models.llama.projection import Projection, balance_gated, balance_normed, one_thread
from foretell.models.llama.rope import Rope, interleave, turn
from foretell.models.target import Output

_PROBE_TOKENS = 32


@dataclass(frozen=True, eq=False)
class LlamaState:
    cache: KVCache
    embeddings: dict[int, Tensor] = field(default_factory=dict)
    """By first position, [length, width] inputs that replace tokens of the prompt, such as a picture's."""
    offsets: Tensor | None = None
    """[positions, width], added to the inputs: learned positions, besides the rotary ones."""


class _Weights(NamedTuple):
    qkv: Projection
    out: Projection
    up: Projection
    down: Projection
    head_gains: Tensor | None
    """[heads + kv_heads, size]: the weights of the queries' norm, then the keys'."""

    @classmethod
    def read(cls, checkpoint: Checkpoint, config: LlamaConfig, layer: int) -> "_Weights":
        name = f"{config.prefix}layers.{layer}"

        def read(key: str) -> Tensor:
            tensor = checkpoint[f"{name}.{key}"]
            if not tensor.is_floating_point() or tensor.element_size() < 2:
                raise ModelError(f"{name}.{key} of {checkpoint.name} is quantised to {tensor.dtype}")
            turned = key.startswith(("self_attn.q_", "self_attn.k_"))
            return interleave(tensor, config.head_size) if turned else tensor

        def join(*parts: str, norm: str | None = None, activation: Activation | None = None) -> Projection:
            """Several projections of one input as one layer."""
            biased = f"{name}.{parts[0]}.bias" in checkpoint
            return Projection(
                torch.cat([read(f"{part}.weight") for part in parts]),
                torch.cat([read(f"{part}.bias") for part in parts]) if biased else None,
                None if norm is None else Norm(read(f"{norm}.weight"), None, config.eps),
                activation,
            )

        head_gains = None
        if config.head_norms:
            q, k = read("self_attn.q_norm.weight"), read("self_attn.k_norm.weight")
            head_gains = torch.stack([q] * config.heads + [k] * config.kv_heads)
        return cls(
            join(*(f"self_attn.{part}_proj" for part in "qkv"), norm="input_layernorm"),
            join("self_attn.o_proj"),
            join("mlp.gate_proj", "mlp.up_proj", norm="post_attention_layernorm", activation="swiglu"),
            join("mlp.down_proj"),
            head_gains,
        )


class _Block:
    def __init__(self, weights: _Weights, config: LlamaConfig, backend: Backend) -> None:
        self._config, self._backend = config, backend
        self.qkv, self.out, self.up, self.down = (layer.pack(backend) for layer in weights[:4])
        self._head_gains = None if weights.head_gains is None else backend.place(weights.head_gains)

    def attend(self, x: Tensor, factors: Tensor, cache: Tensor, batch: TreeBatch) -> tuple[Tensor, Tensor]:
        """The block's first half, with its residual, and its queries."""
        config, qkv = self._config, self.qkv(x)
        heads = qkv.view(batch.num_nodes, -1, config.head_size)  # queries, keys and values; a view of `qkv`
        if self._head_gains is not None:
            qk = heads[:, : len(self._head_gains)]
            torch.mul(rms_norm(qk, (config.head_size,), None, config.eps), self._head_gains, out=qk)
        turn(qkv, factors)
        q, k, v = heads.split_with_sizes((config.heads, config.kv_heads, config.kv_heads), 1)
        return self.out(self._backend.tree_attention(q, k, v, cache, batch), x), q


class _Probe:
    """A few tokens that go through each block in fp32 as it is loaded, and show which inputs are large."""

    def __init__(self, config: LlamaConfig, embeddings: Tensor) -> None:
        self._config, self._backend = config, Backend(embeddings.device, "fp32", 1)
        # Tokenizers number the common tokens first.
        tokens = (300 + 977 * torch.arange(_PROBE_TOKENS)) % min(config.vocabulary, 3000)
        self._x = embeddings[tokens].float()
        self._batch = TreeBatch([range(-1, len(tokens) - 1)], [0], [0], embeddings.device)
        self._factors = _rope(config, len(tokens), embeddings.device).factors(self._batch.positions)
        self._cache = torch.empty(2, config.kv_heads, len(tokens), config.head_size)

    @one_thread()
    def balance_block(self, weights: _Weights) -> _Weights:
        """Call for each block in turn."""
        block, x = _Block(weights, self._config, self._backend), self._x
        attended, _ = block.attend(x, self._factors, self._cache, self._batch)
        gated = block.up(attended)
        self._x = block.down(gated, attended)
        up, down = balance_gated(balance_normed(weights.up, attended), weights.down, gated)
        return weights._replace(qkv=balance_normed(weights.qkv, x), up=up, down=down)

    @one_thread()
    def balance_head(self, head: Projection) -> Projection:
        return balance_normed(head, self._x)


def _rope(config: LlamaConfig, positions: int, device: torch.device) -> Rope:
    return Rope(config.frequencies, positions, config.heads + config.kv_heads, config.kv_heads, device)


class Llama:
    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, kv_rows: int, cuts: Sequence[Tensor] = ()
    ) -> None:
        """Each of `cuts` lists the tokens of one of `heads`. Without them, one head has all tokens."""
        self.config = config = LlamaConfig.read(checkpoint)
        self.taps: Sequence[int] = ()
        """The blocks whose outputs make a pass's `features`, as [nodes, taps, width]."""
        self.backend = backend
        self.pool = KVPool(backend, config.layers, config.kv_heads, config.head_size, kv_rows)
        self._rope = _rope(config, min(config.context, kv_rows), backend.device)
        # Left in the checkpoint's type, so that on a CPU only the rows that are looked up take memory.
        self._embeddings = checkpoint[f"{config.prefix}embed_tokens.weight"].to(backend.device)
        probe = _Probe(config, self._embeddings) if backend.precision == "int8" else None
        self._blocks = []
        for layer in range(config.layers):
            weights = _Weights.read(checkpoint, config, layer)
            self._blocks.append(_Block(probe.balance_block(weights) if probe else weights, config, backend))
        norm = Norm(checkpoint[f"{config.prefix}norm.weight"], None, config.eps)
        whole = checkpoint[config.head]
        heads = [Projection(rows, norm=norm) for rows in [whole[cut] for cut in cuts] or [whole]]
        self.heads = [(probe.balance_head(head) if probe else head).pack(backend) for head in heads]

    def reserve(self, rows: int) -> LlamaState:
        """Room for a prompt and its output. Rows beyond those let the last drafts branch."""
        config = self.config
        if rows > config.context:
            raise OptionError(
                f"the request needs {rows} positions, and the model's context is {config.context}"
            )
        if config.window is not None and rows > config.window:
            raise OptionError(
                f"the request needs {rows} positions; attention past the model's sliding window "
                f"of {config.window} is not supported"
            )
        return LlamaState(self.pool.reserve(rows))

    def release(self, state: LlamaState) -> None:
        self.pool.release(state.cache)

    def embed(self, tokens: Tensor) -> Tensor:
        """[tokens, width]"""
        return self.backend.place(self._embeddings.index_select(0, tokens))

    def verify(self, states: Sequence[LlamaState], tokens: Tensor, batch: TreeBatch) -> Output:
        """The hidden states are those before the last norm."""
        return self._forward(states, tokens, batch)[0]

    def read(self, state: LlamaState, tokens: Sequence[int]) -> tuple[Output, Tensor]:
        """Commit a piece of a prompt. Also returns the last block's queries, [tokens, heads, size]."""
        cache, device = state.cache, self.backend.device
        if cache.length + len(tokens) > cache.capacity:
            raise ValueError("the tokens would overrun their stream's KV rows")
        batch = TreeBatch([range(-1, len(tokens) - 1)], [cache.start], [cache.length], device)
        result = self._forward([state], torch.tensor(tokens, dtype=torch.int32, device=device), batch)
        cache.length += len(tokens)
        return result

    def attention(self, cache: KVCache, queries: Tensor) -> Tensor:
        """[length]: the last block's mean attention to each row, from the newest rows' `queries`."""
        keys = self.pool.layers[-1][0].narrow(1, cache.start, cache.length).float()
        grouped = torch.unflatten(queries.float(), 1, (len(keys), -1))
        scores = torch.einsum("nkgd,kld->kgnl", grouped, keys) / self.config.head_size**0.5
        later = torch.ones_like(scores[0, 0], dtype=torch.bool).triu(cache.length - len(queries) + 1)
        return torch.softmax(scores.masked_fill(later, -torch.inf), -1).mean((0, 1, 2))

    def _forward(
        self, states: Sequence[LlamaState], tokens: Tensor, batch: TreeBatch
    ) -> tuple[Output, Tensor]:
        x = self.embed(tokens)
        for state, span in zip(states, batch.spans, strict=True):
            for position, rows in state.embeddings.items():
                # A prompt is a chain at the head of its tree, so its node `i` is at position `prefix + i`.
                at = position - span.prefix_len
                first, end = max(at, 0), min(at + len(rows), span.num_nodes)
                if first < end:
                    x[span.node_start + first : span.node_start + end] = rows[first - at : end - at]
            if state.offsets is not None:
                own = span.node_slice
                x[own] += state.offsets.index_select(0, batch.positions[own])

        factors, tapped = self._rope.factors(batch.positions), []
        for layer, (block, cache) in enumerate(zip(self._blocks, self.pool.layers, strict=True)):
            x, queries = block.attend(x, factors, cache, batch)
            x = block.down(block.up(x), x)
            if layer in self.taps:
                tapped.append(x)
        return Output(x, torch.stack(tapped, 1) if tapped else None), queries

    def logits(self, hidden: Tensor) -> Tensor:
        return self.heads[0](hidden)
