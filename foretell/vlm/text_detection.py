"""Finds the text in a picture and its size, from the pixels alone.

The picture is cut into narrow upright strips. Within a strip, a line of text is a short run of rows of high
contrast, with plain paper of one brightness above and below it. The strips are narrow, so a page may be
tilted or unevenly lit. The ink may be darker or lighter than the paper.
"""

import math
from typing import NamedTuple

import numpy as np
from PIL.Image import Image

Box = tuple[int, int, int, int]
"""Left, top, right and bottom, in pixels."""

_MAX_PIXELS = 4_200_000  # A larger picture is reduced first. The sizes below are in the reduced picture.
_STRIP_WIDTH = 32
_MIN_HEIGHT, _MAX_HEIGHT = 5, 72  # of a line
_CHARACTER_WIDTH = 0.65  # of its height
_MIN_CONTRAST = 24  # grey levels
_PAPER_CONTRAST = 0.35  # A row is paper if its contrast is under this share of the highest nearby.
_MIN_EVIDENCE = 3  # characters times their share. Windows and fences seldom reach it.
_DOCUMENT_SHARE = 0.4


class Text(NamedTuple):
    box: Box
    """Around all of it."""
    height: float
    """Of a typical line's letters, in pixels."""
    characters: float
    """An estimate, which leaves out short words."""
    is_document: bool
    """Whether the text is much of the picture's detail, unlike a sign in a street."""
    spans: np.ndarray
    """[pieces, 2]: the top and bottom of each piece of a line."""


def find_text(picture: Image) -> Text | None:
    factor = math.ceil(math.sqrt(picture.width * picture.height / _MAX_PIXELS))
    grey = np.asarray(picture.convert("L").reduce(factor))
    rows, strips = len(grey), grey.shape[1] // _STRIP_WIDTH
    if strips < 3:
        return None
    top, height, busy_rows = _find_runs(grey[:, : strips * _STRIP_WIDTH])

    def continues(step: int) -> np.ndarray:
        """Whether the strip `step` to the right has a run of about the same height beside each run."""
        middle = top + height // 2 + step * rows
        other = np.searchsorted(top, middle, "right") - 1
        beside = (other >= 0) & (middle < top[other] + height[other])
        return np.asarray(beside & (np.abs(np.log2(height[other] / height)) < 0.8))

    left, right = continues(-1), continues(1)
    in_word, in_line = left | right, left & right
    characters = float((_STRIP_WIDTH / (_CHARACTER_WIDTH * height[in_line])).sum())
    share = float(height[in_word].sum() / max(busy_rows, 1))
    if characters * share < _MIN_EVIDENCE:
        return None
    is_document = share >= _DOCUMENT_SHARE
    boxed = in_word | is_document  # In a document, a lone mark may be a digit.
    strip, row = np.divmod(top[boxed], rows)
    x0, x1 = (int(edge) * _STRIP_WIDTH * factor for edge in (strip.min(), strip.max() + 1))
    spans = factor * np.stack([row, row + height[boxed]], 1)
    box = x0, int(spans.min()), x1, int(spans.max())
    return Text(box, factor * float(np.median(height[in_line])), characters, is_document, spans)


def _find_runs(grey: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """The first rows and heights of the runs that look like letters, and the count of all busy rows.

    Rows are numbered down the first strip, then down the second, and so on.
    """
    rows = len(grey)
    pixels = grey.reshape(rows, -1, _STRIP_WIDTH).T.reshape(_STRIP_WIDTH, -1).astype(np.int16, order="C")
    light, dark, brightness = pixels.max(0), pixels.min(0), pixels.mean(0, dtype=np.float32)
    nearby = contrast = light - dark
    for shift in (1, 2, 4):
        nearby = np.maximum(nearby, np.maximum(np.roll(nearby, shift), np.roll(nearby, -shift)))
    busy = contrast > np.maximum(_PAPER_CONTRAST * nearby, _MIN_CONTRAST)
    busy[::rows] = busy[rows - 1 :: rows] = False  # so that no run goes on into the next strip
    edges = np.flatnonzero(np.diff(busy)) + 1
    top, bottom = edges[::2], edges[1::2]

    lightest, darkest = np.maximum.reduceat(light, edges)[::2], np.minimum.reduceat(dark, edges)[::2]
    above, below, height, depth = brightness[top - 1], brightness[bottom], bottom - top, lightest - darkest
    variation = np.add.reduceat(np.abs(np.diff(pixels, axis=0)).sum(0, dtype=np.int32), edges)[::2]
    strokes = variation / (2 * depth * height)  # that an average row crosses
    letters = (
        (height >= _MIN_HEIGHT)
        & (height <= _MAX_HEIGHT)
        & (np.abs(above - below) < 0.2 * depth)  # The same paper lies above and below,
        & (np.abs(above + below - lightest - darkest) > 0.55 * depth)  # and the ink is all on one side of it.
        & (strokes > np.maximum(0.5, 14 / height))  # Smaller letters have more strokes in a strip.
    )
    return top[letters], height[letters], int(busy.sum())
