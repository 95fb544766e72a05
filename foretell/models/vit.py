"""A vision transformer under timm's tensor names, read at its second-to-last block."""

from collections.abc import Generator
from functools import partial
from itertools import count

import torch
from torch import Tensor

from foretell.api.errors import ModelError
from foretell.kernels import Activation, Backend, Linear, Norm
from foretell.models.checkpoint import Checkpoint

_EPS = 1e-6
_HEAD_MULTIPLE = 64  # the C kernel takes no other head sizes


class Vit:
    def __init__(self, checkpoint: Checkpoint, prefix: str, head_size: int, backend: Backend) -> None:
        """Every other size comes from the weights. Class and register tokens take no position."""
        self._backend, self._head_size = backend, head_size
        self._attend = Backend.dense_attention if head_size % _HEAD_MULTIPLE else backend.dense_attention

        # Pixels stay in floating point, as in `Siglip`.
        kernel = checkpoint[f"{prefix}patch_embed.proj.weight"]
        positions = checkpoint[f"{prefix}pos_embed"][0].float()
        self._patch, self.side = kernel.shape[-1], round(len(positions) ** 0.5)
        self.size: int = self.side * self._patch
        """Pixels along the picture's edge."""
        if self.side**2 != len(positions) or len(kernel) % head_size:
            raise ModelError(
                f"{prefix}pos_embed of {checkpoint.name} is {list(positions.shape)}, "
                f"which is not a square of patches with heads of {head_size}"
            )
        self._kernel = backend.place(kernel.permute(2, 3, 1, 0).flatten(0, 2))
        self._positions = backend.place(positions + checkpoint[f"{prefix}patch_embed.proj.bias"])
        leading = [name for name in (f"{prefix}cls_token", f"{prefix}reg_token") if name in checkpoint]
        self._leading = [backend.place(checkpoint[name][0]) for name in leading]

        depth = next(n for n in count() if f"{prefix}blocks.{n}.norm1.weight" not in checkpoint)
        if depth < 2:
            raise ModelError(f"{checkpoint.name} has no tensor named {prefix}blocks.{depth}.norm1.weight")
        layers = (partial(_layer, checkpoint, f"{prefix}blocks.{n}.", backend) for n in range(depth - 1))
        self._blocks = [
            (
                layer("attn.qkv", norm="norm1"),
                layer("attn.proj", scale="ls1"),
                layer("mlp.fc1", norm="norm2", activation="gelu"),
                layer("mlp.fc2", scale="ls2"),
            )
            for layer in layers
        ]

    def encode(self, pixels: Tensor) -> Generator[None, None, Tensor]:
        """Normalised [size, size, 3] to [side * side, width], with no last norm. It pauses at each block."""
        patches = pixels.view(self.side, self._patch, self.side, -1).transpose(1, 2)
        x = torch.addmm(self._positions, self._backend.place(patches.reshape(self.side**2, -1)), self._kernel)
        x = torch.cat([*self._leading, x])
        for qkv, out, up, down in self._blocks:
            yield
            q, k, v = qkv(x).view(len(x), 3, -1, self._head_size).unbind(1)
            x = out(self._attend(q, k, v), x)
            x = down(up(x), x)
        return x[-(self.side**2) :]


def _layer(
    checkpoint: Checkpoint,
    block: str,
    backend: Backend,
    name: str,
    norm: str | None = None,
    activation: Activation | None = None,
    scale: str | None = None,
) -> Linear:
    def read(module: str) -> tuple[Tensor, Tensor]:
        return checkpoint[f"{block}{module}.weight"], checkpoint[f"{block}{module}.bias"]

    weight, bias = read(name)
    # LayerScale folds into the layer's rows. OpenVLA renames timm's `gamma`.
    for key in (f"{block}{scale}.scale_factor", f"{block}{scale}.gamma") if scale else ():
        if key in checkpoint:
            gains = checkpoint[key].float()
            weight, bias = weight * gains[:, None], bias * gains
    return backend.linear(weight, bias, Norm(*read(norm), _EPS) if norm else None, activation)
