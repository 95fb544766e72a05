"""Laying a subtitle's words out in balanced lines."""

import re
import unicodedata
from dataclasses import dataclass

from foretell.media.phrases import SENTENCE, break_cost, columns, split_words

_IMBALANCE_COST = 40.0  # times the sum of squared differences from the mean line, as shares of the width
_LONE_WORD_COST = 12.0

_DIRECTION_OVERRIDES = re.compile("[\u202a-\u202e\u2066-\u2069]")
_SRT_LOOKALIKES = str.maketrans("<>{}\\", "\u2039\u203a\uff5b\uff5d\u29f5")
_ENTITY = re.compile(r"&(?=#?\w+;)")


def plain(text: str) -> str:
    """One line, without control characters or surrogates. Joiners stay: Persian and emoji need them."""
    text = _DIRECTION_OVERRIDES.sub("", text)
    kept = (c for c in text if c.isspace() or unicodedata.category(c) not in ("Cc", "Cs"))
    return " ".join("".join(kept).split())


def escape_srt(text: str) -> str:
    """SRT has no escapes, and players act on HTML tags, `{\\an8}` and `\\N`. This also disarms `-->`."""
    return _ENTITY.sub("\uff06", text.translate(_SRT_LOOKALIKES))


@dataclass(frozen=True)
class Unit:
    """Text that is never broken: a word with its punctuation, or a phrase of Japanese."""

    text: str
    spaced: bool
    """Whether a space comes before it."""
    columns: int
    """As SRT writes it, which is never narrower than WebVTT."""
    break_cost: float
    """Of a break before it."""


def split_units(text: str, language: str, width: int, previous: str = "") -> list[Unit]:
    """The units of a `plain` text that follows the word `previous`."""
    units: list[Unit] = []
    for word in split_words(text, width):
        # Chinese and Japanese punctuation brings its own space.
        spaced = word[0] == " " if units else not re.search("[\u3000-\u303f\uff01-\uff1f]$", previous)
        word = word.lstrip()
        cost = break_cost(previous, word, language) if previous else SENTENCE
        units.append(Unit(word, spaced, columns(escape_srt(word)), cost))
        previous = word
    return units


class Layout:
    """The fewest lines that hold some units, broken where it costs least.

    This is dynamic programming as in Knuth and Plass's line breaking, so adding a unit reuses all the work.
    """

    def __init__(self, width: int, indent: int = 0) -> None:
        """`indent` columns of the first line are taken. A unit that is too wide gets a line to itself."""
        self._width, self._indent = width, indent
        self._units: list[Unit] = []
        self._best = [(0, 0.0, 0, 0)]
        """For the first 0, 1, 2... units: the lines, their cost, their columns and the last one's start."""

    def add(self, unit: Unit) -> None:
        self._units.append(unit)
        last, length, choices = len(self._units) - 1, 0, []
        for first in range(last, -1, -1):
            opening = self._units[first]
            line = length + opening.columns + (0 if first else self._indent)
            if line > self._width and first < last:
                break
            count, cost, total, _ = self._best[first]
            cost += _IMBALANCE_COST * (line / self._width) ** 2 + (opening.break_cost if first else 0)
            cost += _LONE_WORD_COST * (first == last and 2 * line < self._width)
            choices.append((count + 1, cost, total + line, first))
            length += opening.columns + opening.spaced
        self._best.append(min(choices))

    @property
    def count(self) -> int:
        return self._best[-1][0]

    @property
    def cost(self) -> float:
        """Of its breaks, its lone words and its imbalance."""
        count, cost, total, _ = self._best[-1]
        return cost - _IMBALANCE_COST * (total / self._width) ** 2 / count if count > 1 else 0.0

    def lines(self) -> list[str]:
        lines, last = [], len(self._units)
        while last:
            first = self._best[last][3]
            lines.append("".join(" " * unit.spaced + unit.text for unit in self._units[first:last]).lstrip())
            last = first
        return lines[::-1]
