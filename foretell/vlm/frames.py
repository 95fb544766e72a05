"""A video's frames on their way to the vision encoder. Tiles that did not change are not encoded again."""

from typing import NamedTuple

import numpy as np

from foretell.api.vision import Picture
from foretell.media.picture import encode_picture, load_picture
from foretell.vlm.images import EncoderCache, ImageInput, TileOptions, content_key
from foretell.vlm.tiling import Grid

_WINDOW = 4  # pixels of a tile, each way. Their mean is free of most sensor noise, and still shows a lamp.


class _Encoded(NamedTuple):
    key: bytes
    size: tuple[int, int]
    grid: Grid | None
    image: ImageInput
    pixels: list[np.ndarray]
    """Of each tile when it was encoded, and not in the last frame, so that a slow change adds up."""


class FrameFilter:
    """Replaces each tile of a frame with the one last encoded in its place, if the two barely differ."""

    def __init__(self, cache: EncoderCache, options: TileOptions, min_change: float, cache_salt: str) -> None:
        self._cache, self._options, self._min_change = cache, options, min_change
        self._cache_salt = cache_salt
        self._last: _Encoded | None = None
        self._last_reused = False

    def load(self, frame: Picture) -> tuple[ImageInput, bool]:
        """The picture to use for this frame, and whether an earlier frame has changed it."""
        content, last, options = encode_picture(frame), self._last, self._options
        key = content_key(content)
        if last is not None and last.key == key:
            return last.image, self._last_reused
        with self._cache.decode_slots:
            picture = load_picture(content)
            grid = chosen = self._cache.choose_grid(picture, options)
            if last is not None and (last.size != picture.size or not self._min_change):
                last = None
            if last is not None and last.grid and grid and last.grid.can_replace(grid):
                grid = last.grid  # Text is found a little differently in each frame.
            tiled = self._cache.cut(picture, grid, options)
        image, pixels = self._cache.assemble(tiled, options, self._cache_salt), list(tiled.tiles)
        reused = grid != chosen
        if last is not None and last.grid == grid:
            tiles = list(image.tiles)
            for index, (tile, old) in enumerate(zip(last.image.tiles, last.pixels, strict=True)):
                if tile.key != tiles[index].key and tile_change(old, pixels[index]) <= self._min_change:
                    tiles[index], pixels[index], reused = tile, old, True
            image = image.with_tiles(tiles)
        if self._last is not None and (self._last.grid, self._last.image.tiles) == (grid, image.tiles):
            image = self._last.image  # The caller tells an unchanged picture by its identity.
        self._last, self._last_reused = _Encoded(key, picture.size, grid, image, pixels), reused
        return image, reused


def tile_change(before: np.ndarray, after: np.ndarray) -> float:
    """The largest change in any channel's mean over any small square, where black to white is 1."""
    change = after.astype(np.int16) - before
    for _ in range(2):
        windows = len(change) - _WINDOW + 1
        change = np.add.reduce([change[i : i + windows] for i in range(_WINDOW)], dtype=np.int16).swapaxes(
            0, 1
        )
    return float(np.abs(change).max()) / (255 * _WINDOW**2)
