"""From a camera's picture to each tower's pixels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import ImageOps
from PIL.Image import Image, Resampling
from torch import Tensor

from foretell.api.errors import InputError, ModelError
from foretell.models.checkpoint import Checkpoint

_STRATEGIES = ("resize-naive", "resize-crop", "letterbox")
_MOST_PIXELS = 8192**2  # padding or enlarging a thin strip could otherwise take gigabytes


class Pictures:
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

    def pixels(self, picture: Image) -> list[Tensor]:
        """For each tower, [size, size, 3]."""
        if self._strategy == "letterbox":
            edge = max(picture.size)
            _check_room(picture, edge, edge)
            margins = (edge - picture.width) // 2, (edge - picture.height) // 2
            picture = ImageOps.expand(picture, margins, self._fill)
        squares = {size: np.array(self._square(picture, size)) for size in set(self._sizes)}
        return [
            (torch.from_numpy(squares[size]) / 255 - mean) / std
            for size, (mean, std) in zip(self._sizes, self._norms, strict=True)
        ]

    def _square(self, picture: Image, size: int) -> Image:
        if self._strategy == "resize-naive":
            return picture.resize((size, size), Resampling.BICUBIC)
        width, height = (size * edge // min(picture.size) for edge in picture.size)
        _check_room(picture, width, height)
        left, top = round((width - size) / 2), round((height - size) / 2)
        return picture.resize((width, height), Resampling.BICUBIC).crop((left, top, left + size, top + size))


def _check_room(picture: Image, width: int, height: int) -> None:
    if width * height > _MOST_PIXELS:
        raise InputError(f"images has a picture of {picture.width} x {picture.height}, too long to fit")
