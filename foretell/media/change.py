"""How much a camera's picture has changed."""

import numpy as np
from PIL.Image import Image, Resampling

_CELLS = 32  # along each edge. A cell's mean is free of sensor noise, and still moves with a small object.


class Thumbnail:
    def __init__(self, picture: Image) -> None:
        self._size = picture.size
        self._cells = np.array(picture.resize((_CELLS, _CELLS), Resampling.BOX), dtype=np.int16)

    def resembles(self, other: "Thumbnail", share: float) -> bool:
        """Whether no cell differs by more than this share of the range from black to white."""
        return self._size == other._size and bool(np.abs(self._cells - other._cells).max() <= 255 * share)
