"""From a camera's picture to the decoder's visual tokens: the image processor, towers and projector."""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import ImageOps
from PIL.Image import Image, Resampling
from torch import Tensor

from foretell.api.errors import InputError, ModelError
from foretell.kernels import Backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.vit import TimmVit

_STRATEGIES = ("resize-naive", "resize-crop", "letterbox")
_MAX_PIXELS = 8192**2  # padding or enlarging a thin strip could otherwise take gigabytes
# The one size that the weights do not show.
_HEAD_SIZES = {"vit_large_patch14_reg4_dinov2": 64, "vit_so400m_patch14_siglip_224": 72}
_PREFIXES = ("vision_backbone.featurizer.", "vision_backbone.fused_featurizer.")


class ImageProcessor:
    def __init__(self, checkpoint: Checkpoint, processor: dict[str, Any], sizes: Sequence[int]) -> None:
        """`sizes` has the pixels along an edge, for each tower."""
        where, self._sizes = f"preprocessor_config.json of {checkpoint.name}", sizes
        key = "image_resize_strategy"
        self._strategy = processor.get(key, checkpoint.config.get(key))
        if self._strategy not in _STRATEGIES:
            raise ModelError(f"{where} has {key} {self._strategy!r}; supported are {', '.join(_STRATEGIES)}")
        if any(kind != "bicubic" for kind in processor.get("interpolations") or ()):
            raise ModelError(f"{where} has interpolations other than bicubic")
        try:
            # These are the values used in training. `means` and `stds` have them before rounding to bf16.
            pairs = [(tower["mean"], tower["std"]) for tower in processor["tvf_normalize_params"]]
            self._norms = norms = torch.tensor(pairs, dtype=torch.float32)  # [towers, 2, 3]
        except (KeyError, TypeError, ValueError) as error:
            raise ModelError(f"cannot read tvf_normalize_params in {where}: {error!r}") from error
        if norms.shape != (len(sizes), 2, 3) or not norms.isfinite().all() or (norms[:, 1] <= 0).any():
            raise ModelError(f"tvf_normalize_params in {where} needs a mean and a std for each tower")
        self._fill = tuple(int(255 * mean) for mean in pairs[-1][0])

    def pixel_values(self, picture: Image) -> list[Tensor]:
        """For each tower, [size, size, 3]."""
        if self._strategy == "letterbox":
            edge = max(picture.size)
            _check_size(picture, edge, edge)
            margins = (edge - picture.width) // 2, (edge - picture.height) // 2
            picture = ImageOps.expand(picture, margins, self._fill)
        squares = {size: np.array(self._resize(picture, size)) for size in set(self._sizes)}
        return [
            (torch.from_numpy(squares[size]) / 255 - mean) / std
            for size, (mean, std) in zip(self._sizes, self._norms, strict=True)
        ]

    def _resize(self, picture: Image, size: int) -> Image:
        if self._strategy == "resize-naive":
            return picture.resize((size, size), Resampling.BICUBIC)
        width, height = (size * edge // min(picture.size) for edge in picture.size)
        _check_size(picture, width, height)
        left, top = round((width - size) / 2), round((height - size) / 2)
        return picture.resize((width, height), Resampling.BICUBIC).crop((left, top, left + size, top + size))


def _check_size(picture: Image, width: int, height: int) -> None:
    if width * height > _MAX_PIXELS:
        raise InputError(f"images has a picture of {picture.width} x {picture.height}, too long to fit")


class VisionBackbone:
    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        name, config = checkpoint.name, checkpoint.config
        model_ids = [str(model_id).partition(".")[0] for model_id in config.get("timm_model_ids") or ()]
        towers = sum(f"{prefix}pos_embed" in checkpoint for prefix in _PREFIXES)
        if not model_ids or not set(model_ids) <= set(_HEAD_SIZES):
            raise ModelError(f"{name} has timm_model_ids {model_ids}; supported are {', '.join(_HEAD_SIZES)}")
        if len(model_ids) != towers:
            raise ModelError(f"{name} has {len(model_ids)} timm_model_ids, and weights for {towers} towers")
        if any(config.get("timm_override_act_layers") or ()):
            raise ModelError(f"{name} has timm_override_act_layers, which is not supported")
        self._towers = [
            TimmVit(checkpoint, prefix, _HEAD_SIZES[model_id], backend)
            for prefix, model_id in zip(_PREFIXES, model_ids, strict=False)
        ]
        self.image_sizes = sizes = [tower.image_size for tower in self._towers]
        self.num_patches = self._towers[0].grid_size ** 2
        if config.get("image_sizes", sizes) != sizes:
            raise ModelError(f"{name} has image_sizes {config['image_sizes']}, and towers for {sizes}")
        layers = [f"projector.fc{n + 1}" for n in range(towers + 1)]  # fused towers get a third
        self._projector = [
            backend.linear(
                checkpoint[f"{layer}.weight"],
                checkpoint[f"{layer}.bias"],
                activation=None if layer == layers[-1] else "gelu",
            )
            for layer in layers
        ]

    def encode_batch(self, pictures: Sequence[Sequence[Tensor]]) -> Generator[None, None, Sequence[Tensor]]:
        """From each picture's `pixel_values` to its [patches, the decoder's width]."""
        features = []
        for index, tower in enumerate(self._towers):
            features.append((yield from tower.encode_batch([picture[index] for picture in pictures])))
        x = torch.cat(features, 2).flatten(0, 1)
        for layer in self._projector:
            x = layer(x)
        return torch.split(x, self.num_patches)
