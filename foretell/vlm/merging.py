"""Chooses, before the vision tower runs, which patches it merges and which tokens it leaves out.

A *cell* is the square of patches that becomes one token. SmolVLM's tower gathers a cell's content into its
four middle patches, and uses blank patches near text to hold what it has read. So a blank cell keeps its
token and its middle patches, and only the rim around them is merged.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_BLANK_CONTRAST = 24  # levels, in every channel of a patch
_EMPTY_CONTRAST = 12  # over a whole tile, which is then not read at all
_MEASURED_CELL = 4  # patches a side. Merging rims has not been measured on other towers.


class TileInput(NamedTuple):
    """A tile as the vision tower takes it."""

    pixels: np.ndarray  # uint8 [size, size, 3]
    groups: np.ndarray | None = None
    """[patches]: the row of the tower that each patch is merged into. None merges nothing."""
    kept: np.ndarray | None = None
    """bool [cells]: the cells that give a token. None is all of them."""


class PatchMerger:
    def __init__(self, patch_size: int, grid_size: int, cell_size: int, registers: np.ndarray) -> None:
        """`registers`, bool [patches], marks the positions that are never merged."""
        self._patch_size, self._grid_size, self._cell_size = patch_size, grid_size, cell_size
        self._registers = registers
        self._cells_across = grid_size // cell_size
        row, column = np.divmod(np.arange(grid_size**2), grid_size)
        self._cell = row // cell_size * self._cells_across + column // cell_size
        self._corner = row // 2 * grid_size + column // 2
        rim = np.isin(row % cell_size, (0, cell_size - 1)) | np.isin(column % cell_size, (0, cell_size - 1))
        self._rim = rim & (cell_size == _MEASURED_CELL)

    def merge(self, tiles: Sequence[np.ndarray], merge_blank: bool, keep: float) -> list[TileInput]:
        """For a grid's tiles and then the whole picture's. A picture of one tile is left as it is.

        Of the `keep` share of all tokens, the whole picture gets its own first, and the rest go to the grid's
        cells of most contrast. Each other cell is one row of the tower, which its neighbours attend to.
        """
        if len(tiles) == 1 or (keep == 1 and not merge_blank):
            return [TileInput(tile) for tile in tiles]
        contrast = np.stack([self._contrast(tile) for tile in tiles])  # [tiles, patches]
        detail = np.stack([np.bincount(self._cell, patches) for patches in contrast])  # [tiles, cells]
        kept = np.zeros(detail.shape, bool)
        count = max(math.ceil(keep * detail.size) - detail.shape[1], 0)
        kept.flat[np.argsort(-detail[:-1], axis=None, kind="stable")[:count]] = True
        if merge_blank:
            kept[[_is_empty(tile) for tile in tiles]] = False
        kept[-1] = True
        blank = (contrast <= _BLANK_CONTRAST) & merge_blank
        return [
            TileInput(tile, self._groups(patches, cells), None if cells.all() else cells)
            for tile, patches, cells in zip(tiles, blank, kept, strict=True)
        ]

    def _contrast(self, tile: np.ndarray) -> np.ndarray:
        """[patches]: the widest range of any channel."""
        grid, size = self._grid_size, self._patch_size
        bands = tile[: grid * size, : grid * size].reshape(grid, size, grid, size, 3)
        return np.asarray((bands.max(1).max(2) - bands.min(1).min(2)).max(2)).ravel()

    def _groups(self, blank: np.ndarray, kept: np.ndarray) -> np.ndarray | None:
        """Each corner's blank rim is one group. Where no cell nearby has ink, the whole rim is one.

        Merging whole rims beside text as well makes the model repeat digits.
        """
        patches, mergeable = len(blank), blank & self._rim
        inked = np.bincount(self._cell, ~blank).reshape(self._cells_across, -1) > 0
        near_ink = sliding_window_view(np.pad(inked, 1), (3, 3)).any((2, 3)).ravel()
        labels = np.where(mergeable, patches + self._corner, np.arange(patches))
        labels = np.where(mergeable & ~near_ink[self._cell] | ~kept[self._cell], -1 - self._cell, labels)
        labels = np.where(self._registers, np.arange(patches), labels)
        distinct, groups = np.unique(labels, return_inverse=True)
        return None if len(distinct) == patches else groups


def _is_empty(tile: np.ndarray) -> bool:
    return bool((tile.max(0).max(0) - tile.min(0).min(0)).max() <= _EMPTY_CONTRAST)
