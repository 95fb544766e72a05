"""The text front end: splitting streamed text into sentences, and normalizing them for speech."""

import re
import unicodedata
from collections.abc import Callable, Collection

from num2words import num2words

from foretell.api.errors import InputError

MAX_CHARACTERS = 240  # a longer sentence is split at a comma, or else at a space

_END = re.compile(r"""[.!?;…]["'’”)\]*_]*(?=\s)|[。！？；]|\n[ \t\r]*\n|\n(?=[-*•] |\d+\. |#)""")  # noqa: RUF001
_ABBREVIATION = re.compile(r"(?:\b(?:Mrs?|Ms|Dr|Prof|St|vs|e\.g|i\.e|[A-HJ-Z])|^\s*\d+)\.$")
_BREAKS = (re.compile(r"[,:](?=\s)|[，、]"), re.compile(r"\s"))  # noqa: RUF001
_LOOK_AHEAD = 16  # characters past the limit that may still show that a sentence ended before it

_MAX_DIGITS = 12  # a longer number is read digit by digit
_NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
_MONEY = {"$": ("dollar", "cent", "cents"), "€": ("euro", "cent", "cents"), "£": ("pound", "penny", "pence")}
_SIGNS = {"%": "percent", "&": "and", "+": "plus", "=": "equals", "@": "at", "/": "slash", "°": "degrees"}
_SCALES = {"C": "Celsius", "F": "Fahrenheit"}
_TITLES = {"Mr": "Mister", "Mrs": "Missus", "Dr": "Doctor", "e.g": "for example", "i.e": "that is"}
_TO_ASCII = str.maketrans("‘’−–", "''--") | dict.fromkeys(map(ord, "—()[]"), ", ")  # noqa: RUF001
_PUNCTUATION = frozenset(".,!?;:'-。，！？；：、")  # noqa: RUF001


class SentenceSplitter:
    """Splits text as it arrives. The sentences do not depend on how the text was cut into pieces."""

    def __init__(self) -> None:
        self._text = ""

    def push(self, piece: str) -> list[str]:
        """Return the sentences that are now complete. One that ends in a full stop waits for a character."""
        text, start, sentences = self._text + piece, 0, []
        while (length := _sentence_length(text[start : start + MAX_CHARACTERS + _LOOK_AHEAD])) is not None:
            sentences.append(text[start : start + length].strip())
            start += length
        self._text = text[start:]
        return [sentence for sentence in sentences if sentence]

    def flush(self) -> list[str]:
        rest, self._text = self._text.strip(), ""
        return [rest] if rest else []


def _sentence_length(text: str) -> int | None:
    """The length of the first sentence, or None if more text could change it."""
    for match in _END.finditer(text):
        if match.end() <= MAX_CHARACTERS and not _ABBREVIATION.search(text[: match.end()]):
            return match.end()
    if len(text) < MAX_CHARACTERS + _LOOK_AHEAD:
        return None
    for pattern in _BREAKS:
        if ends := [match.end() for match in pattern.finditer(text, MAX_CHARACTERS // 4, MAX_CHARACTERS)]:
            return ends[-1]
    return MAX_CHARACTERS


def normalize_text(text: str, scripts: Collection[str] = ("LATIN",)) -> str:
    """Spell out numbers and signs in English, and drop markup. The result is empty if nothing is left to say.

    `scripts` are those that the model reads, as the first words of Unicode's character names.
    """
    text = unicodedata.normalize("NFKC", text).translate(_TO_ASCII)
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
    text = "".join(c if c.isalnum() or c in _PUNCTUATION else " " for c in text)
    text = re.sub(r" ?([.,!?;:])(?: ?[.,;:])*", r"\1", " ".join(text.split())).strip(" ,-")
    return text if any(map(str.isalnum, text)) else ""


def _script(character: str) -> str:
    return unicodedata.name(character, "UNKNOWN").split()[0].partition("-")[0]


def _integer(number: int, kind: str = "cardinal") -> str:
    return str(num2words(number, to=kind)).replace(",", "")


def _digits(digits: str) -> str:
    return " ".join(_integer(int(digit)) for digit in digits)


def _number(written: str) -> str:
    whole, _, fraction = written.replace(",", "").partition(".")
    by_digit = len(whole) > _MAX_DIGITS or (len(whole) > 1 and int(whole[0]) == 0)
    words = _digits(whole) if by_digit else _integer(int(whole))
    return f"{words} point {_digits(fraction)}" if fraction else words


def _time(match: re.Match[str]) -> str:
    hour, minute = int(match[1]), int(match[2])
    if minute:
        return f"{_integer(hour)} {'oh ' * (minute < 10)}{_integer(minute)}"
    if re.match(r" [AP] M\b", match.string[match.end() :]):
        return _integer(hour)
    return _integer(hour) + (" o'clock" if 1 <= hour <= 12 else " hundred")


def _money(match: re.Match[str]) -> str:
    unit, penny, pence = _MONEY[match[1]]
    whole, _, fraction = match[2].partition(".")
    if len(fraction) != 2 or match[3]:
        return f" {_number(match[2])}{match[3] or ''} {unit}{'s' * (match[0][1:] != '1')} "
    cents = int(fraction)
    small = f" {_integer(cents)} {penny if cents == 1 else pence}" if cents else ""
    return f" {_number(whole)} {unit}{'s' * (whole != '1')}{small} "


_RULES: list[tuple[re.Pattern[str], Callable[[re.Match[str]], str]]] = [
    (re.compile(pattern), words)
    for pattern, words in {
        r"\b(Mrs?|Dr|e\.g|i\.e)\.": lambda match: _TITLES[match[1]],
        r"(?i)(?<=\d) ?([ap])(?:m\b|\.m\.?)": lambda match: f" {match[1].upper()} M",
        r"(?<![\d:])([01]?\d|2[0-3]):([0-5]\d)(?![\d]|:\d)": _time,
        r"(?<![\w.,])-(?=[$€£]?\.?\d)": lambda _: " minus ",
        rf"([$€£])({_NUMBER})( (?:thousand|[mb]illion)\b)?": _money,
        r"\b(\d{1,9})(?:st|nd|rd|th)\b": lambda match: _integer(int(match[1]), "ordinal"),
        r"(?i)\b(in|since|until) (1[1-9]\d\d|20\d\d)(?=[.,;!?]?$|[.,;!?] )": lambda match: (
            f"{match[1]} {_integer(int(match[2]), 'year')}"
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
