"""Finds greedy text that has fallen into a loop: one piece, exactly repeated, for too long.

Tables and lists of numbers repeat themselves with good reason, so they may go on much longer than prose.
"""

from collections.abc import Callable
from typing import NamedTuple

_HISTORY = 8192
"""The most characters that are looked at."""


class Limit(NamedTuple):
    """Repetition is a loop once it has both so many characters and so many copies."""

    characters: int
    copies: int


PROSE, DIGITS, DATA = Limit(400, 4), Limit(128, 4), Limit(1500, 40)
# JSON has less patience, since it is of no use unless it is closed before `max_tokens`.
JSON_PROSE, JSON_DIGITS, JSON_ITEMS = Limit(160, 4), Limit(48, 4), Limit(240, 8)
_SHORTEST = JSON_DIGITS.characters


def extended(history: str, text: str) -> str:
    return (history + text)[-_HISTORY:]


def loop_in(history: str, limit_of: Callable[[str], Limit]) -> str:
    """The last copy of what the text repeats at its end, if that is past its limit. Otherwise empty."""
    if (earlier := history.rfind(history[-_SHORTEST:], 0, -1)) < 0:
        return ""
    period = len(history) - _SHORTEST - earlier
    limit = limit_of(unit := history[-period:])
    length = max(limit.characters, limit.copies * period)
    return unit if length <= len(history) and history.endswith(history[-length:-period]) else ""


def text_limit(unit: str) -> Limit:
    """Data is a table's row, or text that is mostly not letters."""
    if unit.isdigit():
        return DIGITS
    is_data = "|" in unit or "\t" in unit or 2 * sum(map(str.isalpha, unit)) <= len("".join(unit.split()))
    return DATA if is_data else PROSE


def json_limit(unit: str) -> Limit:
    if '"' in unit:
        return JSON_ITEMS
    if {*unit.replace(",", " ").split()} <= {"true", "false", "null"}:
        return DATA
    return {PROSE: JSON_PROSE, DIGITS: JSON_DIGITS, DATA: DATA}[text_limit(unit)]
