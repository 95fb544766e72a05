"""The towers and the projector: from pixels to the decoder's visual rows."""

from collections.abc import Generator, Sequence

import torch
from torch import Tensor

from foretell.api.errors import ModelError
from foretell.kernels import Backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.vit import TimmVit

# The one size that the weights do not show.
_HEAD_SIZES = {"vit_large_patch14_reg4_dinov2": 64, "vit_so400m_patch14_siglip_224": 72}
_PREFIXES = ("vision_backbone.featurizer.", "vision_backbone.fused_featurizer.")


class Vision:
    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        name, config = checkpoint.name, checkpoint.config
        kinds = [str(kind).partition(".")[0] for kind in config.get("timm_model_ids") or ()]
        towers = sum(f"{prefix}pos_embed" in checkpoint for prefix in _PREFIXES)
        if not kinds or not set(kinds) <= set(_HEAD_SIZES):
            raise ModelError(f"{name} has timm_model_ids {kinds}; supported are {', '.join(_HEAD_SIZES)}")
        if len(kinds) != towers:
            raise ModelError(f"{name} has {len(kinds)} timm_model_ids, and weights for {towers} towers")
        if any(config.get("timm_override_act_layers") or ()):
            raise ModelError(f"{name} has timm_override_act_layers, which is not supported")
        self._towers = [
            TimmVit(checkpoint, prefix, _HEAD_SIZES[kind], backend)
            for prefix, kind in zip(_PREFIXES, kinds, strict=False)
        ]
        self.sizes = [tower.image_size for tower in self._towers]
        self.rows = self._towers[0].grid_size ** 2
        if config.get("image_sizes", self.sizes) != self.sizes:
            raise ModelError(f"{name} has image_sizes {config['image_sizes']}, and towers for {self.sizes}")
        layers = [f"projector.fc{n + 1}" for n in range(towers + 1)]  # fused towers get a third
        self._projector = [
            backend.linear(
                checkpoint[f"{layer}.weight"],
                checkpoint[f"{layer}.bias"],
                activation=None if layer == layers[-1] else "gelu",
            )
            for layer in layers
        ]

    def encode(self, pixels: Sequence[Tensor]) -> Generator[None, None, Tensor]:
        """[rows, the decoder's width]"""
        features = []
        for tower, own in zip(self._towers, pixels, strict=True):
            features.append((yield from tower.encode(own)))
        x = torch.cat(features, 1)
        for layer in self._projector:
            x = layer(x)
        return x
