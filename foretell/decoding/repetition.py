"""Finds greedy text that has fallen into a loop: one piece, repeated for too long, exactly or with a counter.

Tables and lists of numbers repeat themselves with good reason, so they may go on much longer than prose.
"""

import re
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
NUMBERED, NEVER = Limit(400, 10), Limit(_HISTORY + 1, 0)
_SHORTEST = JSON_DIGITS.characters

_COUNTER = re.compile(r'(?<![\d.])\d{1,6}(?=[.)] )|("\w+": )(\d{1,6})(?![\d.])')
"""The number of a list's item, or a JSON key and its integer."""


def extended(history: str, text: str) -> str:
    return (history + text)[-_HISTORY:]


def loop_in(history: str, limit_of: Callable[[str], Limit]) -> str:
    """The last copy of what the text repeats at its end, if that is past its limit. Otherwise empty.

    A counter in that copy is 0.
    """
    if unit := _repeated(history, limit_of):
        return unit
    # `str.translate` is slow unless all of the text is ASCII.
    no_digits = history.encode().translate(None, b"0123456789").decode()
    if not _repeated(no_digits, lambda _: Limit(0, NUMBERED.copies)):  # a quicker test
        return ""
    unit = _repeated(_zero_counters(history), _counting_limit)
    return unit if any(map(str.isalpha, unit)) else ""  # Bare counting is no loop.


def _zero_counters(text: str) -> str:
    """Put 0 for each item's number, and each key's integer, that is one more than the last."""
    last: dict[str, int] = {}

    def replace(match: re.Match[str]) -> str:
        key, number = match[1] or "", int(match[2] or match[0])
        counts, last[key] = number == last.get(key, 0) + 1, number
        return f"{key}0" if counts else match[0]

    return _COUNTER.sub(replace, text)


def _counting_limit(unit: str) -> Limit:
    """Records that differ only in their number may be right, such as those of a row of free seats."""
    if '": ' in unit:
        return DATA
    return NEVER if _is_row(unit) else NUMBERED


def _is_row(unit: str) -> bool:
    return "|" in unit or "\t" in unit


def _repeated(history: str, limit_of: Callable[[str], Limit]) -> str:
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
    is_data = _is_row(unit) or 2 * sum(map(str.isalpha, unit)) <= len("".join(unit.split()))
    return DATA if is_data else PROSE


def json_limit(unit: str) -> Limit:
    if '"' in unit:
        return JSON_ITEMS
    if {*unit.replace(",", " ").split()} <= {"true", "false", "null"}:
        return DATA
    return {PROSE: JSON_PROSE, DIGITS: JSON_DIGITS, DATA: DATA}[text_limit(unit)]
