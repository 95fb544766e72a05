"""Composites a transparent picture onto a background against which its content can be seen."""

import numpy as np
from PIL import Image, ImageFilter

_LIGHT = 160
"""The brightest grey level that is easy to read on white."""
_FALLOFF = 16
"""Grey levels of contrast over which the cost of being near the background falls by a factor of e."""
_CELLS, _LEAST_CELL = 256, 3
"""Nearness to transparency is judged on a grid: at most so many cells a side, of at least so many pixels."""


def flatten(image: Image.Image) -> Image.Image:
    """An RGBA image as RGB. The background is white, unless that would hide something."""
    alpha = image.getchannel("A")
    if alpha.getextrema()[0] == 255:
        return image.convert("RGB")
    picture = Image.new("RGB", image.size, (_background(_edge_histogram(image, alpha)),) * 3)
    picture.paste(image, mask=alpha)
    return picture


def _edge_histogram(image: Image.Image, alpha: Image.Image) -> np.ndarray:
    """Counts of the grey levels of visible pixels near transparent ones. Only they meet the background."""
    cell = max(_LEAST_CELL, max(image.size) // _CELLS)
    near = alpha.reduce(cell).filter(ImageFilter.MinFilter(3)).point(lambda value: 255 * (value < 255))
    faintest = int(np.flatnonzero(alpha.histogram())[-1]) // 8  # Fainter pixels often hold arbitrary colours.
    mask = Image.new("L", image.size)
    mask.paste(
        alpha.point(lambda value: 255 * (value > faintest)),
        mask=near.resize(image.size, Image.Resampling.NEAREST),
    )
    return np.array(image.convert("L").histogram(mask))


def _background(counts: np.ndarray) -> int:
    """The grey level furthest from those counted: black for light writing, mid-grey for light and dark."""
    if not counts[_LIGHT + 1 :].any():
        return 255
    levels = np.arange(256)
    closeness = np.exp(-np.abs(levels[:, None] - levels) / _FALLOFF)  # [background, counted level]
    # The worst level decides, and by the root of its count, so no drawing outweighs a small caption.
    return int((closeness * np.sqrt(counts)).max(axis=1).argmin())
