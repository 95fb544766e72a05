"""The decoder of a policy on SmolVLM as it is trained: frozen layers, each matrix with a low-rank update."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from foretell.kernels import Backend
from foretell.models.rope import compute_freqs_cis, rotate_halves
from foretell.vla.smolvlm import Adapter, Backbone, LoRA


class Prompts(NamedTuple):
    wordings: Sequence[Sequence[int]]
    """The tokens of each different instruction in the batch. The decoder reads each once."""
    wording_ids: Tensor
    """[batch]: which of them each row starts with."""
    observations: Tensor
    """[batch, tokens, width]"""


class _FrozenMatmul(torch.autograd.Function):
    """A frozen matrix needs no gradient of its own, so both directions run on the inference kernels.

    On a CPU those are int8, and several times as fast as fp32.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: "_AdaptedLinear") -> Tensor:
        ctx.layer = layer
        return layer.matmul(x.to(layer.dtype).contiguous()).float()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.transposed(gradient.to(ctx.layer.dtype).contiguous()).float(), None


class _AdaptedLinear:
    def __init__(self, weight: Tensor, lora: LoRA, backend: Backend) -> None:
        self.matmul, self.transposed = backend.linear(weight), backend.linear(weight.T.contiguous())
        self.dtype, self._lora = backend.dtype, lora

    def __call__(self, x: Tensor) -> Tensor:
        frozen: Tensor = _FrozenMatmul.apply(x, self)
        return frozen.addmm_(x @ self._lora.a.T, self._lora.b, alpha=self._lora.gain)


class LoRADecoder:
    """`SmolVLMPolicy` runs the same weights, merged, on the shared decoder."""

    def __init__(self, backbone: Backbone, adapter: Adapter, backend: Backend) -> None:
        self._backbone, self._adapter, self._device = backbone, adapter, backend.device
        self._layers: dict[int, dict[str, _AdaptedLinear]] = {}
        for layer, name, lora in adapter.updates():
            linear = _AdaptedLinear(backbone.projection(layer, name), lora, backend)
            self._layers.setdefault(layer, {})[name] = linear

    def __call__(self, prompts: Prompts, tokens: Tensor, kept: Tensor | None = None) -> Tensor:
        """[batch, tokens, BINS]: the logits of each of `tokens`, given those before it.

        `kept` is [batch, count], in rising order: the only input tokens to read, each at its own position.
        The logits are then those of the first token and of the one after each of these.
        """
        adapter, config, device = self._adapter, self._backbone.config, self._device
        (batch, length), observed = tokens.shape, prompts.observations.shape[1]
        if kept is None:
            kept = torch.arange(length - 1, device=device).expand(batch, -1)
        actions = adapter.embeddings()[tokens.gather(1, kept)] + adapter.positions()[kept]
        own = torch.cat([prompts.observations, actions], 1)  # [batch, own tokens, width]
        words = self._backbone.embeddings[[token for wording in prompts.wordings for token in wording]]
        x = torch.cat([words.to(own), own.flatten(0, 1)])  # [nodes, width]

        # Positions count from the instruction's end, since RoPE depends only on their differences.
        offsets = torch.cat([torch.arange(observed, device=device).expand(batch, -1), observed + kept], 1)
        positions = [
            *(torch.arange(-len(wording), 0) for wording in prompts.wordings),
            offsets.flatten().cpu(),
        ]
        freqs_cis = compute_freqs_cis(config.inv_freq, torch.cat(positions)).to(device)[:, None]
        layout = _Layout.of(prompts, own.shape[1], kept.shape[1], length - 1)

        def norm(x: Tensor) -> Tensor:
            return functional.rms_norm(x, x.shape[-1:], eps=config.rms_norm_eps)

        heads = config.num_heads, config.num_kv_heads, config.num_kv_heads
        for layer in self._layers.values():
            qk, v = (
                layer["qkv"](norm(x))
                .view(len(x), sum(heads), -1)
                .split_with_sizes([sum(heads[:2]), heads[2]], 1)
            )
            qkv = torch.cat([rotate_halves(qk, freqs_cis), v], 1).index_select(0, layout.nodes.flatten())
            q, k, v = torch.unflatten(qkv, 0, (batch, -1)).transpose(1, 2).split_with_sizes(heads, 1)
            attended = functional.scaled_dot_product_attention(q, k, v, layout.mask, enable_gqa=True)
            x = x + layer["out"](
                attended.transpose(1, 2).reshape(len(qkv), -1).index_select(0, layout.places)
            )
            gate, up = layer["up"](norm(x)).chunk(2, 1)
            x = x + layer["down"](functional.silu(gate) * up)
        return norm(x[len(words) :].view(own.shape)[:, observed - 1 :]) @ adapter.lm_head().T


class _Layout(NamedTuple):
    """Linear layers take a flat list of nodes, in which rows share an instruction. Attention takes rows."""

    nodes: Tensor
    """[batch, length]: each row's nodes, padded on the left."""
    places: Tensor
    """[nodes]: where in the flattened rows each node stands, once."""
    mask: Tensor
    """[batch, 1, length, length], to be added to the attention scores."""

    @classmethod
    def of(cls, prompts: Prompts, own: int, kept: int, actions: int) -> "_Layout":
        """A row has `own` nodes after its instruction. The last `kept` are a sample of `actions` tokens."""
        lengths, ids = torch.tensor([*map(len, prompts.wordings)]), prompts.wording_ids
        back = torch.arange(-int(lengths.max()), 0)
        words = torch.where(back >= -lengths[:, None], lengths.cumsum(0)[:, None] + back, -1)[ids]
        nodes = torch.cat([words, lengths.sum() + torch.arange(len(ids) * own).view(-1, own)], 1)
        real, length = (nodes >= 0).flatten(), nodes.shape[1]
        places = torch.zeros(int(nodes.max()) + 1, dtype=torch.long)
        places[nodes.flatten()[real]] = real.nonzero()[:, 0]

        # A sampled action token stands for those left out, so attention is shared as in a whole chunk.
        weights = (nodes >= 0).float()
        weights[:, length - kept :] = actions / max(kept, 1)
        mask = (weights[:, None] * torch.ones(length, length).tril(-1) + torch.eye(length)).log()
        return cls(
            *(part.to(prompts.observations.device) for part in (nodes.clamp_min(0), places, mask[:, None]))
        )
