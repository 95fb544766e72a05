"""Vision transformers for square images of the size that they were trained at."""

from collections.abc import Generator, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from foretell.api.errors import ModelError
from foretell.kernels import Activation, Backend, Linear, Rounding
from foretell.models.checkpoint import Checkpoint
from foretell.models.layers import Loader, TransformerBlock, packed_attention

_ACTIVATIONS: dict[str, Activation] = {"gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu"}


class _PatchEmbedding:
    """It stays in floating point: in int8, a patch's faint texture would be lost beside its brightness."""

    def __init__(self, loader: Loader, conv: str, positions: Tensor) -> None:
        weight, self._place = loader[f"{conv}.weight"], loader.backend.place
        self.patch_size: int = weight.shape[-1]
        self.grid_size: int = round(len(positions) ** 0.5)
        self._weight = self._place(weight.permute(2, 3, 1, 0).flatten(0, 2))
        self._bias = self._place(positions.float() + loader[f"{conv}.bias"])

    def __call__(self, pixels: Tensor) -> Tensor:
        side = self.grid_size * self.patch_size  # a convolution leaves out the rest, such as 6 pixels of 384
        patches = (
            pixels[:side, :side].view(self.grid_size, self.patch_size, self.grid_size, -1).transpose(1, 2)
        )
        return torch.addmm(self._bias, self._place(patches.reshape(self.grid_size**2, -1)), self._weight)


class Siglip:
    """SigLIP's vision tower, under the tensor names of transformers."""

    def __init__(self, checkpoint: Checkpoint, prefix: str, config: dict[str, Any], backend: Backend) -> None:
        """`config` may leave out what transformers takes as the default."""
        activation = config.get("hidden_act", "gelu_pytorch_tanh")
        if activation not in _ACTIVATIONS:
            raise ModelError(f"the vision tower of {checkpoint.name} has the activation {activation!r}")
        loader = Loader(checkpoint, backend, prefix, config.get("layer_norm_eps", 1e-6))
        positions = loader["embeddings.position_embedding.weight"]
        self._embed = _PatchEmbedding(loader, "embeddings.patch_embedding", positions)
        self.grid_size, self.patch_size = self._embed.grid_size, self._embed.patch_size
        norms = positions.float().norm(dim=1)
        self.registers = norms > 2 * norms.median()
        """bool [patches]: the few positions that training has set apart, whatever their pixels are."""
        self.image_size: int = config.get("image_size", 224)
        if self.image_size // self._embed.patch_size != self.grid_size:
            raise ModelError(
                f"the positions of {checkpoint.name} do not fit its image_size of {self.image_size}"
            )
        depth = config.get("num_hidden_layers", 12)
        self._blocks = []
        for index in range(depth):
            # Block scales slow a layer by a sixth here, so they go where they gain the most for their cost:
            # the first third of the tower, the small output projections, and the last MLP with its outliers.
            layer, blocks = loader.submodule(f"encoder.layers.{index}"), Rounding(block_scales=True)
            linear = partial(layer.linear, rounding=blocks if 3 * index < depth else None)
            self._blocks.append(
                TransformerBlock(
                    config.get("num_attention_heads", 16),
                    linear(*(f"self_attn.{x}_proj" for x in "qkv"), norm=layer.norm("layer_norm1")),
                    linear("self_attn.out_proj", rounding=blocks),
                    linear("mlp.fc1", norm=layer.norm("layer_norm2"), activation=_ACTIVATIONS[activation]),
                    linear("mlp.fc2", rounding=blocks) if index == depth - 1 else linear("mlp.fc2"),
                )
            )
        self._backend, self._norm = backend, loader.device_norm("post_layernorm")

    def encode_batch(
        self, images: Sequence[Tensor], groups: Sequence[Tensor | None]
    ) -> Generator[None, None, list[Tensor]]:
        """Each normalised [image_size, image_size, 3] to [patches, hidden_size]. It yields before each block.

        An image's `groups`, [patches], number the row that each patch is merged into. As in ToMe, a row is
        its patches' mean, and attention counts it once for each of them. They all get its output.
        """
        merged = [_merge(self._embed(pixels), group) for pixels, group in zip(images, groups, strict=True)]
        lengths = [len(rows) for rows, _ in merged]
        attend = self._backend.encoder_attention(lengths, [bias for _, bias in merged])
        x = torch.cat([rows for rows, _ in merged])
        for block in self._blocks:
            yield
            qkv = block.qkv_proj(x).view(len(x), 3, block.num_heads, -1)
            x = block.mlp(block.out_proj(attend(qkv[:, 0], qkv[:, 1:].split_with_sizes(lengths)), x))
        outputs = zip(torch.split(self._norm(x), lengths), groups, strict=True)
        return [rows if group is None else rows[group.to(rows.device)] for rows, group in outputs]


def _merge(patches: Tensor, groups: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The mean of each group's rows, and the logarithm of its size, to be added to attention scores."""
    if groups is None:
        return patches, None
    sizes, device = torch.bincount(groups), patches.device
    order, starts = groups.argsort(stable=True), sizes.cumsum(0) - sizes
    return embedding_bag(order.to(device), patches, starts.to(device), mode="mean"), sizes.log().to(device)


class TimmVit:
    """A ViT under timm's tensor names. Its output is that of the second-to-last block, with no norm."""

    def __init__(self, checkpoint: Checkpoint, prefix: str, head_dim: int, backend: Backend) -> None:
        """Every other size comes from the weights. Class and register tokens have no position embedding."""
        loader = Loader(checkpoint, backend, prefix, norm_eps=1e-6)
        positions = loader["pos_embed"][0]
        self._embed = _PatchEmbedding(loader, "patch_embed.proj", positions)
        self.grid_size = self._embed.grid_size
        self.image_size = self.grid_size * self._embed.patch_size
        if self.grid_size**2 != len(positions) or positions.shape[1] % head_dim:
            raise ModelError(
                f"{prefix}pos_embed of {checkpoint.name} is {list(positions.shape)}, "
                f"which is not a square of patches with heads of {head_dim}"
            )
        self._prefix_tokens = [backend.place(loader[x][0]) for x in ("cls_token", "reg_token") if x in loader]
        depth = next(i for i in count() if f"blocks.{i}.norm1.weight" not in loader)
        if depth < 2:
            raise ModelError(f"{checkpoint.name} has no tensor named {prefix}blocks.{depth}.norm1.weight")
        self._blocks = [
            TransformerBlock(
                positions.shape[1] // head_dim,
                layer.linear("attn.qkv", norm=layer.norm("norm1")),
                _fold_layer_scale(layer, "attn.proj", "ls1"),
                layer.linear("mlp.fc1", norm=layer.norm("norm2"), activation="gelu"),
                _fold_layer_scale(layer, "mlp.fc2", "ls2"),
            )
            for layer in (loader.submodule(f"blocks.{i}") for i in range(depth - 1))
        ]
        self._backend = backend

    def encode_batch(self, images: Sequence[Tensor]) -> Generator[None, None, Tensor]:
        """From normalised [image_size, image_size, 3] each, to [images, patches, hidden_size].

        It yields before each block.
        """
        x = torch.cat([rows for pixels in images for rows in (*self._prefix_tokens, self._embed(pixels))])
        attention = packed_attention(self._backend, [len(x) // len(images)] * len(images))
        for block in self._blocks:
            yield
            x = block(x, attention)
        return x.view(len(images), -1, x.shape[1])[:, -(self.grid_size**2) :]


def _fold_layer_scale(loader: Loader, name: str, scale: str) -> Linear:
    """A linear layer with the LayerScale after it, if there is one, folded into its rows."""
    weight, bias = loader[f"{name}.weight"], loader[f"{name}.bias"]
    for key in (f"{scale}.scale_factor", f"{scale}.gamma"):  # OpenVLA's name, and timm's
        if key in loader:
            weight, bias = weight * loader[key].float()[:, None], bias * loader[key].float()
    return loader.backend.linear(weight, bias)
