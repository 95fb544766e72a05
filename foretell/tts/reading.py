"""Written text as it is read aloud: numbers and signs become English words, and markup goes."""

import re
import unicodedata
from collections.abc import Callable, Collection

from num2words import num2words

from foretell.api.errors import InputError

_MOST_DIGITS = 12  # a longer number is read digit by digit
_NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
_MONEY = {"$": ("dollar", "cent", "cents"), "€": ("euro", "cent", "cents"), "£": ("pound", "penny", "pence")}
_SIGNS = {"%": "percent", "&": "and", "+": "plus", "=": "equals", "@": "at", "/": "slash", "°": "degrees"}
_SCALES = {"C": "Celsius", "F": "Fahrenheit"}
_TITLES = {"Mr": "Mister", "Mrs": "Missus", "Dr": "Doctor", "e.g": "for example", "i.e": "that is"}
_PLAIN = str.maketrans("‘’−–", "''--") | dict.fromkeys(map(ord, "—()[]"), ", ")  # noqa: RUF001
_KEPT = frozenset(".,!?;:'-。，！？；：、")  # noqa: RUF001


def read_aloud(text: str, scripts: Collection[str]) -> str:
    """Empty if there is nothing to say. `scripts` are the first words of Unicode's names, such as LATIN."""
    text = unicodedata.normalize("NFKC", text).translate(_PLAIN)
    found = {_script(character): character for character in text if character.isalpha()}
    for script, character in found.items():
        if script not in scripts:
            raise InputError(
                f"the text has {script.title()} script ({character!r}), and this model reads only "
                + " and ".join(name.title() for name in scripts)
            )
    if found.keys() <= {"LATIN"}:  # English numbers would be out of place in other scripts
        for pattern, words in _RULES:
            text = pattern.sub(words, text)
    text = "".join(c if c.isalnum() or c in _KEPT else " " for c in text)
    text = re.sub(r" ?([.,!?;:])(?: ?[.,;:])*", r"\1", " ".join(text.split())).strip(" ,-")
    return text if any(map(str.isalnum, text)) else ""


def _script(character: str) -> str:
    return unicodedata.name(character, "UNKNOWN").split()[0].partition("-")[0]


def _whole(number: int, kind: str = "cardinal") -> str:
    return str(num2words(number, to=kind)).replace(",", "")


def _digits(digits: str) -> str:
    return " ".join(_whole(int(digit)) for digit in digits)


def _number(written: str) -> str:
    whole, _, fraction = written.replace(",", "").partition(".")
    spelt = len(whole) > _MOST_DIGITS or (len(whole) > 1 and int(whole[0]) == 0)
    words = _digits(whole) if spelt else _whole(int(whole))
    return f"{words} point {_digits(fraction)}" if fraction else words


def _time(match: re.Match[str]) -> str:
    hour, minute = int(match[1]), int(match[2])
    if minute:
        return f"{_whole(hour)} {'oh ' * (minute < 10)}{_whole(minute)}"
    if re.match(r" [AP] M\b", match.string[match.end() :]):
        return _whole(hour)
    return _whole(hour) + (" o'clock" if 1 <= hour <= 12 else " hundred")


def _money(match: re.Match[str]) -> str:
    unit, penny, pence = _MONEY[match[1]]
    whole, _, fraction = match[2].partition(".")
    if len(fraction) != 2 or match[3]:
        return f" {_number(match[2])}{match[3] or ''} {unit}{'s' * (match[0][1:] != '1')} "
    cents = int(fraction)
    small = f" {_whole(cents)} {penny if cents == 1 else pence}" if cents else ""
    return f" {_number(whole)} {unit}{'s' * (whole != '1')}{small} "


_RULES: list[tuple[re.Pattern[str], Callable[[re.Match[str]], str]]] = [
    (re.compile(pattern), words)
    for pattern, words in {
        r"\b(Mrs?|Dr|e\.g|i\.e)\.": lambda match: _TITLES[match[1]],
        r"(?i)(?<=\d) ?([ap])(?:m\b|\.m\.?)": lambda match: f" {match[1].upper()} M",
        r"(?<![\d:])([01]?\d|2[0-3]):([0-5]\d)(?![\d]|:\d)": _time,
        r"(?<![\w.,])-(?=[$€£]?\.?\d)": lambda _: " minus ",
        rf"([$€£])({_NUMBER})( (?:thousand|[mb]illion)\b)?": _money,
        r"\b(\d{1,9})(?:st|nd|rd|th)\b": lambda match: _whole(int(match[1]), "ordinal"),
        r"(?i)\b(in|since|until) (1[1-9]\d\d|20\d\d)(?=[.,;!?]?$|[.,;!?] )": lambda match: (
            f"{match[1]} {_whole(int(match[2]), 'year')}"
        ),
        r"(?<![\d-])(\d+)-(\d+)(?![\d-])": lambda match: f"{match[1]} to {match[2]}",
        r"(?<![\w.])\.(\d+)": lambda match: f" point {_digits(match[1])} ",
        r"\d+(?:\.\d+){2,}": lambda match: f" {' point '.join(map(_number, match[0].split('.')))} ",
        _NUMBER: lambda match: f" {_number(match[0])} ",
        r"° ?([CF])\b": lambda match: f" degrees {_SCALES[match[1]]}",
        r"[%&+=@/°]": lambda match: f" {_SIGNS[match[0]]} ",
        r" -+ ": lambda _: ", ",
    }.items()
]
