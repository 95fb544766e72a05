"""A Llama-family decoder as a target for the decode loop."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from foretell.api.errors import ModelError, OptionError
from foretell.kernels import Backend, Linear, Norm, TreeBatch
from foretell.kernels.linear import Activation
from foretell.models.cache import KVCache, KVPool
from foretell.models.checkpoint import Checkpoint
from foretell.models.llama.config import LlamaConfig
from foretell.models.llama.rope import Rope, interleave, turn
from foretell.models.target import Output


@dataclass(frozen=True, eq=False)
class LlamaState:
    cache: KVCache
    embeddings: dict[int, Tensor] = field(default_factory=dict)
    """By first position, [length, width] inputs that replace tokens of the prompt, such as a picture's."""


class _Block:
    def __init__(self, checkpoint: Checkpoint, config: LlamaConfig, backend: Backend, name: str) -> None:
        def read(key: str) -> Tensor:
            tensor = checkpoint[f"{name}.{key}"]
            if not tensor.is_floating_point() or tensor.element_size() < 2:
                raise ModelError(f"{name}.{key} of {checkpoint.name} is quantised to {tensor.dtype}")
            turned = key.startswith(("self_attn.q_", "self_attn.k_"))
            return interleave(tensor, config.head_size) if turned else tensor

        def linear(*parts: str, norm: str | None = None, activation: Activation | None = None) -> Linear:
            """Several projections of one input as one layer."""
            biased = f"{name}.{parts[0]}.bias" in checkpoint
            return backend.linear(
                torch.cat([read(f"{part}.weight") for part in parts]),
                torch.cat([read(f"{part}.bias") for part in parts]) if biased else None,
                None if norm is None else Norm(read(f"{norm}.weight"), None, config.eps),
                activation,
            )

        self.qkv = linear(*(f"self_attn.{part}_proj" for part in "qkv"), norm="input_layernorm")
        self.out = linear("self_attn.o_proj")
        self.up = linear("mlp.gate_proj", "mlp.up_proj", norm="post_attention_layernorm", activation="swiglu")
        self.down = linear("mlp.down_proj")
        self.head_gains: Tensor | None = None
        """[heads + kv_heads, size]: the weights of the queries' norm, then the keys'."""
        if config.head_norms:
            q, k = read("self_attn.q_norm.weight"), read("self_attn.k_norm.weight")
            self.head_gains = backend.place(torch.stack([q] * config.heads + [k] * config.kv_heads))


class Llama:
    def __init__(self, checkpoint: Checkpoint, backend: Backend, kv_rows: int) -> None:
        self.config = config = LlamaConfig.read(checkpoint)
        self.backend = backend
        self.pool = KVPool(backend, config.layers, config.kv_heads, config.head_size, kv_rows)
        self._blocks = [
            _Block(checkpoint, config, backend, f"{config.prefix}layers.{i}") for i in range(config.layers)
        ]
        positions, turned = min(config.context, kv_rows), config.heads + config.kv_heads
        self._rope = Rope(config.frequencies, positions, turned, config.kv_heads, backend.device)
        # Left in the checkpoint's type, so that on a CPU only the rows that are looked up take memory.
        self._embeddings = checkpoint[f"{config.prefix}embed_tokens.weight"].to(backend.device)
        norm = Norm(checkpoint[f"{config.prefix}norm.weight"], None, config.eps)
        self._head = backend.linear(checkpoint[config.head], None, norm)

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
        x = self.embed(tokens)
        for state, span in zip(states, batch.spans, strict=True):
            for position, rows in state.embeddings.items():
                # A prompt is a chain at the head of its tree, so its node `i` is at position `prefix + i`.
                at = position - span.prefix
                first, end = max(at, 0), min(at + len(rows), span.nodes)
                if first < end:
                    x[span.first + first : span.first + end] = rows[first - at : end - at]

        config, attend, factors = (
            self.config,
            self.backend.tree_attention,
            self._rope.factors(batch.positions),
        )
        shape, parts = (batch.nodes, -1, config.head_size), (config.heads, config.kv_heads, config.kv_heads)
        for block, cache in zip(self._blocks, self.pool.layers, strict=True):
            qkv = block.qkv(x)
            heads = qkv.view(shape)  # [nodes, heads + 2 * kv_heads, size], which changes with `qkv`
            if block.head_gains is not None:
                qk = heads[:, : len(block.head_gains)]
                torch.mul(rms_norm(qk, shape[2:], None, config.eps), block.head_gains, out=qk)
            turn(qkv, factors)
            q, k, v = heads.split_with_sizes(parts, 1)
            x = block.out(attend(q, k, v, cache, batch), x)
            x = block.down(block.up(x), x)
        return Output(x)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)
