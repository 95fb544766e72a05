"""The trainable Llama layers of our own voices and policies, and their conversion for inference.

The layers' attribute names are those of the tensors in the weight files. The norms have no gains.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from foretell.models.checkpoint import InMemoryCheckpoint
from foretell.models.rope import compute_freqs_cis, inverse_frequencies, rotate_halves

HEAD_SIZE, EPS, THETA = 64, 1e-6, 1000.0


def rms_norm(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=EPS)


class _Block(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 2 * inner, bias=False), nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor, freqs_cis: Tensor) -> Tensor:
        qkv = self.qkv(rms_norm(x)).unflatten(2, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        q, k = rotate_halves(qkv[:2], freqs_cis)
        attended = functional.scaled_dot_product_attention(q, k, qkv[2], is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.up(rms_norm(x)).chunk(2, -1)
        result: Tensor = x + self.down(functional.silu(gate) * up)
        return result


class Blocks(nn.ModuleList):
    def __init__(self, width: int, inner: int, layers: int) -> None:
        super().__init__(_Block(width, inner) for _ in range(layers))

    def outputs(self, x: Tensor) -> Iterator[Tensor]:
        """Yield each block's output in turn. Like `x`, each is [batch, length, width]."""
        freqs_cis = compute_freqs_cis(inverse_frequencies(HEAD_SIZE, THETA), torch.arange(x.shape[1]))
        for block in self:
            x = block(x, freqs_cis.to(x.device))
            yield x

    def as_checkpoint(self, name: str, embeddings: Tensor, head: Tensor, context: int) -> InMemoryCheckpoint:
        """The same weights under transformers' names, for `Llama` to load."""
        ones = torch.ones(width := embeddings.shape[1])
        tensors = {"model.embed_tokens.weight": embeddings, "model.norm.weight": ones, "lm_head.weight": head}
        for number, block in enumerate(self):
            qkv, out, up, down = block.parameters()
            attention = zip("qkvo", [*qkv.chunk(3), out], strict=True)
            mlp = zip(("gate", "up", "down"), [*up.chunk(2), down], strict=True)
            parts = {
                **{f"self_attn.{x}_proj": weight for x, weight in attention},
                **{f"mlp.{x}_proj": weight for x, weight in mlp},
                "input_layernorm": ones,
                "post_attention_layernorm": ones,
            }
            tensors |= {f"model.layers.{number}.{part}.weight": weight for part, weight in parts.items()}
        config = {
            "model_type": "llama",
            "hidden_size": width,
            "num_attention_heads": width // HEAD_SIZE,
            "num_hidden_layers": len(self),
            "rms_norm_eps": EPS,
            "rope_theta": THETA,
            "max_position_embeddings": context,
        }
        return InMemoryCheckpoint(name, config, tensors, tensors.__getitem__)
