"""SigLIP's vision tower, on square tiles of the size that it was trained at."""

from collections.abc import Generator
from typing import Any

import torch
from torch import Tensor

from foretell.api.errors import ModelError
from foretell.kernels import Activation, Backend, Linear, Norm
from foretell.models.checkpoint import Checkpoint

_ACTIVATIONS: dict[str, Activation] = {"gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu"}


class Siglip:
    def __init__(self, checkpoint: Checkpoint, prefix: str, config: dict[str, Any], backend: Backend) -> None:
        """`config` may leave out what transformers takes as the default."""
        activation = config.get("hidden_act", "gelu_pytorch_tanh")
        if activation not in _ACTIVATIONS:
            raise ModelError(f"the vision tower of {checkpoint.name} has the activation {activation!r}")
        self._backend, self._heads = backend, config.get("num_attention_heads", 16)

        def norm(name: str) -> Norm:
            weight, bias = (checkpoint[f"{prefix}{name}.{part}"] for part in ("weight", "bias"))
            return Norm(weight, bias, config.get("layer_norm_eps", 1e-6))

        def linear(*names: str, norm: Norm | None = None, activation: Activation | None = None) -> Linear:
            weight, bias = (
                torch.cat([checkpoint[f"{prefix}{name}.{part}"] for name in names])
                for part in ("weight", "bias")
            )
            return backend.linear(weight, bias, norm, activation)

        # Pixels stay in floating point: a patch's faint texture would be lost beside its brightness.
        kernel = checkpoint[f"{prefix}embeddings.patch_embedding.weight"]
        self._patch = kernel.shape[-1]
        self._kernel = backend.place(kernel.permute(2, 3, 1, 0).flatten(0, 2))
        positions = checkpoint[f"{prefix}embeddings.position_embedding.weight"].float()
        self._positions = backend.place(positions + checkpoint[f"{prefix}embeddings.patch_embedding.bias"])
        self.side = round(len(positions) ** 0.5)
        """Patches along a tile's edge."""
        self.size: int = self.side * self._patch
        """Pixels along it."""
        self._blocks = [
            (
                linear(*(f"{name}.self_attn.{x}_proj" for x in "qkv"), norm=norm(f"{name}.layer_norm1")),
                linear(f"{name}.self_attn.out_proj"),
                linear(
                    f"{name}.mlp.fc1", norm=norm(f"{name}.layer_norm2"), activation=_ACTIVATIONS[activation]
                ),
                linear(f"{name}.mlp.fc2"),
            )
            for name in (f"encoder.layers.{layer}" for layer in range(config.get("num_hidden_layers", 12)))
        ]
        self._norm = norm("post_layernorm").to(backend.device, backend.dtype)

    def encode(self, pixels: Tensor) -> Generator[None, None, Tensor]:
        """Normalised [size, size, 3] to [side * side, width]. It pauses after each layer."""
        patches = pixels.view(self.side, self._patch, self.side, -1).transpose(1, 2)
        x = torch.addmm(self._positions, self._backend.place(patches.reshape(self.side**2, -1)), self._kernel)
        for qkv, out, up, down in self._blocks:
            yield
            q, k, v = qkv(x).view(len(x), 3, self._heads, -1).unbind(1)
            x = out(self._backend.dense_attention(q, k, v), x)
            x = down(up(x), x)
        return self._norm(x)
