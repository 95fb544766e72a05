"""Telling whether a camera's frame shows anything new."""

from typing import NamedTuple

import numpy as np
from PIL.Image import Image, Resampling

from foretell.api.vision import Picture
from foretell.media.picture import encode_picture, load_picture
from foretell.vlm.looks import Look, Looks

_CELLS = 32  # along each edge. A cell's mean is free of sensor noise, and still moves with a small object.


class _Reference(NamedTuple):
    look: Look
    size: tuple[int, int]
    cells: np.ndarray


class Scene:
    """Frames are compared with the last one that counted as new, so that a slow change adds up."""

    def __init__(self, looks: Looks, budget: int, min_change: float) -> None:
        self._looks, self._budget, self._min_change = looks, budget, min_change
        self._last: _Reference | None = None

    def see(self, source: Picture) -> tuple[Look, bool]:
        """The frame's look, and whether it is really that of an earlier frame which differs a little."""
        content, last = encode_picture(source), self._last
        key = self._looks.key(content, self._budget)
        if last is not None and last.look.key == key:
            return last.look, False
        with self._looks.decoding:
            return self._compare(key, load_picture(content))

    def _compare(self, key: bytes, picture: Image) -> tuple[Look, bool]:
        last = self._last
        cells = np.array(picture.resize((_CELLS, _CELLS), Resampling.BOX), dtype=np.int16)
        comparable = last is not None and self._min_change and last.size == picture.size
        if last is not None and comparable and np.abs(cells - last.cells).max() <= 255 * self._min_change:
            return last.look, True
        look = self._looks.find(key) or self._looks.add(key, picture, self._budget)
        self._last = _Reference(look, picture.size, cells)
        return look, False
