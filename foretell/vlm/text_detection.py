"""Finds the text in a picture and its size, from the pixels alone.

The picture is cut into narrow upright strips. Within a strip, a line of text is a short run of rows of high
contrast, with plain paper of one brightness above and below it. The strips are narrow, so a page may be
tilted or unevenly lit. The ink may be darker or lighter than the paper. A table's cells are too short to
be lines, so they are looked for separately, with the rules erased.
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
_PATTERN_STROKES, _CLEAR_STROKES = 0.55, 0.8  # in a width of one line's height. A dot has 0.5, letters 1.
_CLEAR_PAPER = 0.12  # the contrast of the paper beside a clear line, as a share of the line's
_SIGN_CHARACTERS, _PAGE_CHARACTERS, _TABLE_CELLS = 10, 100, 20  # the least
_REACH, _MAX_STEPS = 7, 16  # lines' heights; and steps of that length
_MISSED_LINES = 3  # lines' heights above and below a page on a busy background, where a heading may be
_WORD_CROSSINGS = 14  # the least in a strip, times the height: smaller letters have more strokes
_CHARACTER_CROSSINGS = 1.5
_PATTERN_SPREAD = 0.01  # Letters' centroids vary by more than this, and those of a pattern's marks do not.
_TABLE_PAPER = 0.25  # as `_CLEAR_PAPER`, but it allows for JPEG's ringing around small digits
_RULE_STEPS = 1, 2, 4, 8, 16, 32  # A table's rule is longer than their sum.


class Text(NamedTuple):
    box: Box
    """Around all of it."""
    height: float
    """Of a typical line's letters, in pixels."""
    characters: float
    """An estimate, which leaves out short words."""
    is_document: bool
    """Whether the text is much of the picture's detail or fills a page, unlike a sign in a street."""
    spans: np.ndarray
    """[pieces, 2]: the top and bottom of each piece of a line."""


class _Runs(NamedTuple):
    """Runs of rows that look like letters, strip by strip from the left. Each field is [runs]."""

    strip: np.ndarray
    top: np.ndarray
    height: np.ndarray
    strokes: np.ndarray
    """That an average row crosses, in a width equal to the height."""
    paper_contrast: np.ndarray
    """Just above or below the run, as a share of its own."""
    centroid: np.ndarray
    """Of its strokes, from -0.5 at its top to 0.5 at its bottom."""

    @property
    def crossings(self) -> np.ndarray:
        """The strokes that an average row crosses in the whole strip."""
        return np.asarray(self.strokes * _STRIP_WIDTH / self.height)

    def select(self, chosen: np.ndarray) -> "_Runs":
        return _Runs(*(field[chosen] for field in self))

    def box(self, chosen: np.ndarray) -> Box:
        strips, top, bottom = self.strip[chosen], self.top[chosen], (self.top + self.height)[chosen]
        x0, x1 = int(strips.min()) * _STRIP_WIDTH, int(strips.max() + 1) * _STRIP_WIDTH
        return x0, int(top.min()), x1, int(bottom.max())


def find_text(picture: Image) -> Text | None:
    factor = math.ceil(math.sqrt(picture.width * picture.height / _MAX_PIXELS))
    grey = picture.convert("L").reduce(factor)
    if (strips := grey.width // _STRIP_WIDTH) < 3:
        return None
    grey = grey.crop((0, 0, strips * _STRIP_WIDTH, grey.height))
    lines, table = _find_lines(grey, factor), _find_table(grey, factor)
    if table and lines and lines.is_document:  # Lines that miss most of a table are only its headings.
        missed = table.characters > 3 * lines.characters or len(table.spans) > 3 * len(lines.spans)
        return table if missed else lines
    return table or lines


def _find_lines(grey: Image, factor: int) -> Text | None:
    """`grey` is the picture, reduced by `factor`."""
    runs, busy = _find_runs(np.asarray(grey))
    runs = runs.select(runs.crossings > _WORD_CROSSINGS / runs.height)
    (before, left), (_, right) = _neighbours(runs, -1), _neighbours(runs, 1)
    in_word, in_line = left | right, left & right
    if not in_line.any():
        return None
    letters = _STRIP_WIDTH / (_CHARACTER_WIDTH * runs.height)
    clear = _in_clear_line(runs, np.where(left, before, np.arange(len(left))))
    clear_characters, share = letters[clear & in_line].sum(), runs.height[in_word].sum() / busy.sum()
    is_pattern = np.median(runs.strokes[in_line]) < _PATTERN_STROKES
    is_evident = letters[in_line].sum() * share >= _MIN_EVIDENCE and not is_pattern
    if is_document := bool(is_evident and share >= _DOCUMENT_SHARE):
        boxed, missed_lines = np.ones_like(in_word), 0  # A lone mark may be a digit.
    elif clear_characters >= _SIGN_CHARACTERS:
        # The background is busy, so only the part of the picture around the clear lines is judged.
        boxed = in_word = _gather(runs, clear, in_word & (runs.strokes > _PATTERN_STROKES))
        x0, y0, x1, y1 = runs.box(boxed)
        in_line &= boxed
        share = runs.height[boxed].sum() / busy[x0 // _STRIP_WIDTH : x1 // _STRIP_WIDTH, y0:y1].sum()
        is_page = letters[in_line].sum() >= _PAGE_CHARACTERS
        is_document, missed_lines = bool(is_page and share >= _DOCUMENT_SHARE), _MISSED_LINES * is_page
    elif is_evident:
        boxed, missed_lines = in_word, 0
    else:
        return None
    height, characters = factor * float(np.median(runs.height[in_line])), float(letters[in_line].sum())
    (x0, y0, x1, y1), margin = (factor * edge for edge in runs.box(boxed)), round(missed_lines * height)
    box = x0, max(y0 - margin, 0), x1, min(y1 + margin, factor * grey.height)
    spans = factor * np.stack([runs.top, runs.top + runs.height], 1)[boxed]
    return Text(box, height, characters, is_document, spans)


def _find_table(grey: Image, factor: int) -> Text | None:
    """Marks that stand in rows on paper of one shade, if they are much of the detail that is not rules."""
    histogram = np.array(grey.histogram())
    paper = int(histogram.argmax())
    contrast = np.abs(np.arange(256) - paper)
    if histogram[contrast > _MIN_CONTRAST].sum() > histogram.sum() / 2:
        return None
    pixels = np.asarray(grey)
    ink = (contrast > _MIN_CONTRAST // 2)[pixels]
    runs, busy = _find_runs(np.where(_in_rule(ink) | _in_rule(ink.T).T, paper, pixels))
    middle = runs.top + runs.height / 2
    first, last = np.searchsorted(np.sort(middle), [middle - runs.height / 4, middle + runs.height / 4])
    cells = runs.select(last - first >= 3)  # in a row with two others
    if len(cells.top) < _TABLE_CELLS or cells.height.sum() < _DOCUMENT_SHARE * busy.sum():
        return None
    if cells.centroid.std() < _PATTERN_SPREAD or np.median(cells.paper_contrast) > _TABLE_PAPER:
        return None
    x0, y0, x1, y1 = (factor * edge for edge in runs.box(np.ones(len(middle), bool)))
    height, characters = factor * np.median(cells.height), runs.crossings.sum() / _CHARACTER_CROSSINGS
    spans = factor * np.stack([runs.top, runs.top + runs.height], 1)
    return Text((x0, y0, x1, y1), float(height), float(characters), True, spans)


def _in_rule(ink: np.ndarray) -> np.ndarray:
    """Whether each pixel is in a long, unbroken column of ink: a morphological opening."""
    rule = ink.copy("K")
    for step in _RULE_STEPS:
        rule[:-step] &= rule[step:]
        rule[-step:] = False
    for step in _RULE_STEPS:
        rule[step:] |= rule[:-step]
    return rule


def _gather(runs: _Runs, found: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """`found`, and the candidates that can be reached from its box in steps of a few lines."""
    reach, x = _REACH * np.median(runs.height[found]), (runs.strip + 0.5) * _STRIP_WIDTH
    for _ in range(_MAX_STEPS):
        x0, y0, x1, y1 = runs.box(found)
        near = (
            (x > x0 - reach)
            & (x < x1 + reach)
            & (runs.top + runs.height > y0 - reach)
            & (runs.top < y1 + reach)
        )
        if not (new := candidates & near & ~found).any():
            break
        found = found | new
    return found


def _neighbours(runs: _Runs, step: int) -> tuple[np.ndarray, np.ndarray]:
    """For each run, one in the strip `step` to its right, and whether that is beside it and about as high."""
    rows = (runs.top + runs.height).max(initial=0)
    start = runs.strip * rows + runs.top
    middle = start + runs.height // 2 + step * rows
    other = np.searchsorted(start, middle, "right") - 1
    beside = (other >= 0) & (middle < start[other] + runs.height[other])
    return other, beside & (np.abs(np.log2(runs.height[other] / runs.height)) < 0.8)


def _in_clear_line(runs: _Runs, line: np.ndarray) -> np.ndarray:
    """Whether each run is part of a line that is text by itself, however busy the rest of the picture is.

    `line` is the run before each in its line, or itself if it is the first.
    """
    while not np.array_equal(line, earlier := line[line]):
        line = earlier
    length = np.bincount(line)[line]
    strokes, paper = (np.bincount(line, each)[line] / length for each in (runs.strokes, runs.paper_contrast))
    is_long = length * _STRIP_WIDTH >= np.maximum(3 * _STRIP_WIDTH, 4 * runs.height)
    return np.asarray(is_long & (strokes > _CLEAR_STROKES) & (paper < _CLEAR_PAPER))


def _find_runs(grey: np.ndarray) -> tuple[_Runs, np.ndarray]:
    """The runs, and bool [strips, rows]: all the rows of high contrast."""
    rows = len(grey)
    # [_STRIP_WIDTH, strips * rows]: rows are numbered down the first strip, then down the second, and so on.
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
    by_row = np.abs(np.diff(pixels, axis=0)).sum(0, dtype=np.int32)
    variation, moment = (
        np.add.reduceat(each, edges)[::2] for each in (by_row, by_row * np.arange(len(busy)))
    )
    strokes = variation / (2 * depth * height)  # that an average row crosses
    letters = (
        (height >= _MIN_HEIGHT)
        & (height <= _MAX_HEIGHT)
        & (np.abs(above - below) < 0.2 * depth)  # The same paper lies above and below,
        & (np.abs(above + below - lightest - darkest) > 0.55 * depth)  # and the ink is all on one side of it.
        & (strokes > 0.5)
    )
    gap = np.clip(height // 5, 2, 4)  # which clears the letters' blurred edges
    paper = contrast.take([top - gap, bottom - 1 + gap], mode="clip").max(0) / depth
    centroid = (moment / variation + 0.5 - top) / height - 0.5
    fields = *np.divmod(top, rows), height, strokes * height / _STRIP_WIDTH, paper, centroid
    return _Runs(*fields).select(letters), busy.reshape(-1, rows)
