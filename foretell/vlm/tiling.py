"""Chooses a picture's tiles from its shape and the size of its text."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from PIL.Image import Image, Resampling

from foretell.vlm.text_detection import Box, Text, find_text

_TEXT_HEIGHT = 26  # pixels in a tile
_SQUEEZE = 0.8  # Letters may be this much narrower, so that fewer lines are cut in two.
_ROUND_DOWN = 0.3  # of a tile, which is not worth another column or row
_ENOUGH = 0.75  # One tile will do if it gives this share of the wanted resolution.
_MAX_STRETCH = 1.5  # A box that the grid would stretch by more is widened instead.
_JITTER = 32  # pixels by which noise may move the edge of the text that is found
_CHARACTERS_PER_TILE = 25  # so that a sign in a photograph does not cost as much as a page
_PANORAMA, _PANORAMA_TILES = 3, 4  # From this aspect ratio, a picture with no text gets up to so many.


class Grid(NamedTuple):
    """Tiles over part of a picture. One more tile always shows all of it."""

    box: Box
    columns: int
    rows: int
    cuts: tuple[int, ...]
    """Where each row of tiles ends and the next begins, in pixels from the picture's top."""

    def can_replace(self, other: "Grid") -> bool:
        """Whether this grid shows the other's text at about its resolution, in few more tiles."""
        for axis, (tiles, others) in enumerate(((self.columns, other.columns), (self.rows, other.rows))):
            (start, end), (first, last) = self.box[axis::2], other.box[axis::2]
            covers = start <= first + _JITTER and end >= last - _JITTER
            if not covers or not 0.6 <= tiles / (end - start) * (last - first) / others <= 1.7:
                return False
        return True


def choose_grid(picture: Image, tile_size: int, max_tiles: int) -> Grid | None:
    """None if one tile is enough. `max_tiles` counts the tile of the whole picture."""
    if max_tiles < 2:
        return None
    width, height = picture.size
    if (text := find_text(picture)) is None:
        box, scale = (0, 0, width, height), min(1, tile_size / min(width, height) / _MAX_STRETCH)
        if max(width, height) < _PANORAMA * min(width, height):
            return None
        most = _PANORAMA_TILES
    else:
        scale = _TEXT_HEIGHT / text.height if text.is_document else min(_TEXT_HEIGHT / text.height, 1)
        (x0, y0, x1, y1), margin = text.box, round(text.height)
        box = max(x0 - margin, 0), max(y0 - margin, 0), min(x1 + margin, width), min(y1 + margin, height)
        most = 2 + int(text.characters / _CHARACTERS_PER_TILE)
    if tile_size >= _ENOUGH * scale * max(width, height):
        return None
    x0, y0, x1, y1 = box
    wanted = (x1 - x0) * scale * _SQUEEZE / tile_size, (y1 - y0) * scale / tile_size
    columns, rows = _fit(*wanted, min(most, max_tiles - 1))
    side = max((x1 - x0) / columns, (y1 - y0) / rows, tile_size / scale)  # of a tile, in the picture
    x0, x1 = _widen(x0, x1, columns * side / _MAX_STRETCH, width)
    y0, y1 = _widen(y0, y1, rows * side / _MAX_STRETCH, height)
    if columns * rows == 1 and max(x1 - x0, y1 - y0) > _ENOUGH * max(width, height):
        return None
    cuts = (y0 + (y1 - y0) * row // rows for row in range(1, rows))
    if text is not None:
        reach = min(round(text.height), (y1 - y0) // rows // 8)
        cuts = (_between_lines(cut, reach, text) for cut in cuts)
    return Grid((x0, y0, x1, y1), columns, rows, tuple(cuts))


def _between_lines(y: int, reach: int, text: Text) -> int:
    """The height within `reach` of `y` that crosses the least text. A cut line cannot be read."""
    heights = np.array(sorted(range(y - reach, y + reach + 1), key=lambda other: abs(other - y)))[:, None]
    (top, bottom), clearance = text.spans.T, text.height / 8
    return int(heights[((top - clearance < heights) & (heights < bottom + clearance)).sum(1).argmin(), 0])


def _fit(columns: float, rows: float, most: int) -> tuple[int, int]:
    """The grid of at most `most` tiles that comes closest to these numbers of columns and rows."""

    def shortfall(grid: tuple[int, int]) -> float:
        return max(columns / grid[0], 1) ** 2 + max(rows / grid[1], 1) ** 2

    columns_needed = max(math.ceil(columns - _ROUND_DOWN), 1)
    # Where a second column makes the letters wider than they need be, they may be a little lower.
    lower = math.sqrt(min(columns / columns_needed, 1)) if columns_needed > 1 else 1
    rows_needed = max(math.ceil(rows * lower - _ROUND_DOWN), 1)
    grids = [(across, min(rows_needed, most // across)) for across in range(1, min(columns_needed, most) + 1)]
    return min(grids, key=shortfall)


def _widen(start: int, end: int, length: float, limit: int) -> tuple[int, int]:
    """An interval of at least `length` around this one, as far as 0 and `limit` allow."""
    size = min(max(end - start, round(length)), limit)
    start = min(max((start + end - size) // 2, 0), limit - size)
    return start, start + size


def cut_tiles(picture: Image, grid: Grid | None, tile_size: int) -> list[np.ndarray]:
    """uint8 [tile_size, tile_size, 3] each: the grid's tiles row by row, and then the whole picture."""
    bands: list[tuple[Box | None, int]] = []
    if grid is not None:
        x0, y0, x1, y1 = grid.box
        bands = [((x0, top, x1, bottom), grid.columns) for top, bottom in pairwise((y0, *grid.cuts, y1))]
    resized = (
        picture.resize((columns * tile_size, tile_size), Resampling.LANCZOS, box, reducing_gap=2)
        for box, columns in [*bands, (None, 1)]
    )
    return [tile for band in resized for tile in split_tiles(band, tile_size)]


def split_tiles(picture: Image, size: int) -> list[np.ndarray]:
    """The squares of a picture whose sides are multiples of `size`, row by row."""
    corners = ((x, y) for y in range(0, picture.height, size) for x in range(0, picture.width, size))
    return [np.array(picture.crop((x, y, x + size, y + size))) for x, y in corners]
