"""Hot words as people type them and spreadsheets export them: one phrase an entry, with an optional weight.

An entry that has two likely readings is refused, and the message shows how to write each.
"""

import csv
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from foretell.api.errors import OptionError
from foretell.api.options import MAX_HOT_WORD_CHARACTERS, MAX_HOT_WORD_WEIGHT, MAX_HOT_WORDS, HotWord

_MAX_FILE_BYTES = 1 << 20
_MAX_ENTRY_CHARACTERS = 10 * MAX_HOT_WORD_CHARACTERS  # room for quotes, padding and empty cells

# Patterns are matched against a copy in which full-width forms, and other scripts' commas, are ASCII.
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    "\u3001\uff64\u060c\u061b\u066b\u2212", ",,,;.-"
)
_EMPTY_CELLS = re.compile(r'^(?:(?:"")?[,;|\s])*(?:""$)?')
_QUOTES = {
    '"': '"',
    "'": "'",
    "\u201c": "\u201d",
    "\u2018": "\u2019",
    "\u201e": "\u201c",
    "\u00ab": "\u00bb",
    "\u300c": "\u300d",
}
_NUMBER = r"[+-]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][+-]?\d+)?"
_WEIGHTED = re.compile(rf'(.*?)(?P<separator> *[:=,;|\t][ \t]*)(?P<quote>"?)(?P<weight>{_NUMBER})(?P=quote)')
_WEIGHT_ALONE = re.compile(r'(?:"")?[,;|] *"?(?:10|\d)(?:[.,]\d+)?"?')  # after an empty first cell
_THOUSANDS = re.compile(r"(?<![\d.])\d{1,3}(?:,\d{3})+(?!\d)")
_LIST_MARK = re.compile(r"[;|\t]|(?<!\d),|,(?!\d)|\s#")
_NOT_TEXT = re.compile("[\x00-\x08\x0a-\x1f\ud800-\udfff]")
_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\u00ad]")
_COMMENT = re.compile(r"#+(?:\s|$)|sep=.$")
_BULLET = re.compile(r"[-*\u2022\u2013]\s+")
_NUMBERING = re.compile(r"\d+[.)]\s+")
_TEXT_COLUMN = r"(?:hot[ _-]?word|key[ _-]?word|word|phrase|term|text|name)s?"
_WEIGHT_COLUMN = r"(?:weight|boost|score)s?"
_HEADER = re.compile(rf'"?{_TEXT_COLUMN}"?(?P<second> *[:,;|\t]\s*"?{_WEIGHT_COLUMN}"?)?', re.IGNORECASE)


class _Entry(NamedTuple):
    place: str
    """Where it was typed, for error messages."""
    line: str


class _ParsedEntry(NamedTuple):
    text: str
    separator: str = ""
    """What stands before the weight, with its spaces and any opening quote. Empty if there is no weight."""
    weight: str = "1"
    quoted: bool = False

    @property
    def ambiguous(self) -> bool:
        """Whether the "weight" may be the end of the text, as in `16:9`, `John 3:5` or `Python 3,5`."""
        bare = self.separator in (":", ",") and self.weight.isdecimal() and not self.quoted
        return bare and bool(re.search(r"(?:^|\s)\d+$", self.text))


def parse_hot_words(flags: Sequence[str]) -> list[HotWord]:
    """The values of `--hot-word`."""
    return _parse([_Entry("--hot-word", flag) for flag in flags])


def read_hot_words(path: Path) -> list[HotWord]:
    """A UTF-8 file with one entry a line. Blank rows, comments, a header and list markers are skipped."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise OptionError(f"{path} is too large to be a list of hot words")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        number = len(error.object[: error.start + 1].splitlines())
        raise OptionError(f"{path}, line {number}: this is not UTF-8; save the file as UTF-8") from None
    entries = [
        _Entry(f"{path}, line {number}", line)
        for number, line in enumerate(_INVISIBLE.sub("", text).splitlines(), 1)
        if _trim(line) and not _COMMENT.match(line.strip())
    ]
    if entries and (header := _HEADER.fullmatch(_trim(entries[0].line).translate(_TO_ASCII))):
        place, line = entries.pop(0)
        if not header["second"]:
            word = _trim(line)
            raise OptionError(
                f"{place}: {word!r} looks like a header; delete it, or for a hot word write {word}:1"
            )
    elif entries:
        entries = _select_columns(entries)
    entries = [_Entry(place, line.strip()) for place, line in entries]
    if len(entries) > MAX_HOT_WORDS:
        raise OptionError(f"{entries[MAX_HOT_WORDS].place}: there may be at most {MAX_HOT_WORDS} hot words")
    # One numbered line may be a name, such as 1. FC Kaiserslautern.
    numbered = len(entries) > 1 and all(_NUMBERING.match(entry.line) for entry in entries)
    marker = _NUMBERING if numbered else _BULLET
    return _parse([_Entry(p, line[m.end() :] if (m := marker.match(line)) else line) for p, line in entries])


def _select_columns(entries: list[_Entry]) -> list[_Entry]:
    """If the first line names a text and a weight among other columns, keep those two cells of each row."""
    delimiter = max(",;\t", key=entries[0].line.count)
    try:  # Line by line, so that a stray quote spoils only its own row.
        header, *rows = (next(csv.reader([line], delimiter=delimiter)) for _, line in entries)
    except csv.Error:  # A huge cell, which is then refused with its place.
        return entries
    columns = [
        next((i for i, cell in enumerate(header) if re.fullmatch(name, cell.strip(), re.IGNORECASE)), -1)
        for name in (_TEXT_COLUMN, _WEIGHT_COLUMN)
    ]
    if -1 in columns:
        return entries
    selected = []
    for (place, _), row in zip(entries[1:], rows, strict=True):
        text, weight = (row[column].strip() if column < len(row) else "" for column in columns)
        if any(row[len(header) :]) or not re.fullmatch(_NUMBER, weight or "1"):
            raise OptionError(f"{place}: a row needs {len(header)} cells, with a number as its weight")
        selected.append(_Entry(place, '"{}": {}'.format(text.replace('"', '""'), weight or 1)))
    return selected


def _parse(entries: Sequence[_Entry]) -> list[HotWord]:
    for place, line in entries:
        if _NOT_TEXT.search(line.strip()):
            raise OptionError(f"{place}: a hot word must be one line of plain text, in UTF-8")
        if len(line) > _MAX_ENTRY_CHARACTERS:
            raise OptionError(f"{place}: a hot word's length may be at most {MAX_HOT_WORD_CHARACTERS}")
        if _WEIGHT_ALONE.fullmatch(line.strip()):
            raise OptionError(f"{place}: {line!r} has a weight and no hot word")
    parsed_entries = [_parse_entry(_trim(_INVISIBLE.sub("", entry.line))) for entry in entries]
    # The separators that clearly bring a weight in this list also settle its ambiguous entries.
    separators = {parsed.separator.strip(" ") for parsed in parsed_entries if not parsed.ambiguous}
    words = []
    for (place, line), parsed in zip(entries, parsed_entries, strict=True):
        try:
            words.append(_to_hot_word(_trim(line), parsed, separators))
        except OptionError as error:
            raise OptionError(f"{place}: {error}") from None
    return words


def _trim(line: str) -> str:
    """Without the spaces and empty cells around it."""
    narrow = line.translate(_TO_ASCII)
    # The end is matched on the reversed line, which keeps the time linear.
    before, after = (len(side) - len(_EMPTY_CELLS.sub("", side, 1)) for side in (narrow, narrow[::-1]))
    return line[before : len(line) - after]


def _unquote(text: str) -> str | None:
    """The inside of one pair of quotes, in which a doubled quote stands for one. None if it is not that."""
    if len(text) < 2 or (closing := _QUOTES.get(text[0])) != text[-1]:
        return None
    inside = text[1:-1]
    # A single quote between letters is an apostrophe.
    stray = re.sub(r"(?<=\w)['\u2019](?=\w)", "", inside.replace(closing * 2, ""))
    return None if closing in stray else inside.replace(closing * 2, closing)


def _parse_entry(line: str) -> _ParsedEntry:
    """Separate the text from a number at the end that may be its weight."""
    if (inside := _unquote(line)) is not None:
        # A spreadsheet puts quotes around the single cell Lyon:2,5.
        parsed = _parse_entry(inside)
        weighted = parsed.separator.strip() == ":" and not parsed.ambiguous
        return parsed._replace(quoted=True) if weighted else _ParsedEntry(inside, quoted=True)
    # The commas in a number such as 10,000 are hidden, since they bring no weight.
    narrow = _THOUSANDS.sub(lambda number: number[0].replace(",", "0"), line.translate(_TO_ASCII))
    if (match := _WEIGHTED.fullmatch(narrow)) is None:
        return _ParsedEntry(line)
    text, separator = line[: match.end(1)], match["separator"] + match["quote"]
    weight = line[slice(*match.span("weight"))].translate(_TO_ASCII)
    if (inside := _unquote(text.strip())) is not None:
        return _ParsedEntry(inside, separator, weight, quoted=True)
    parsed = _ParsedEntry(text, separator, weight)
    # No weight is written like the end of 3:16 or 10:05.
    if parsed.ambiguous and (float(weight) > MAX_HOT_WORD_WEIGHT or weight != str(int(weight))):
        return _ParsedEntry(line)
    return parsed


def _to_hot_word(line: str, parsed: _ParsedEntry, separators: set[str]) -> HotWord:
    text = unicodedata.normalize("NFC", " ".join(parsed.text.split()))
    literal = f'write "{line.strip(chr(34))}":1, with the quotes'
    if not parsed.quoted and (_LIST_MARK.search(parsed.text.translate(_TO_ASCII)) or text.count('"') % 2):
        raise OptionError(
            f"{line!r} is not one hot word and its weight; give each hot word a line or flag of its own,"
            f' start a header or note with "# ", or if it is one phrase write "{text}", with the quotes'
        )
    if parsed.ambiguous and (parsed.separator not in separators or text.isdecimal()):
        raise OptionError(
            f"{line!r} may end in a weight; write {text}: {parsed.weight} if it does, or else {literal}"
        )
    if re.fullmatch(r".*,\d{3}.*", parsed.weight) or ("," in parsed.weight and parsed.separator == ","):
        raise OptionError(
            f"the weight in {line!r} is not clear; write it as in {text}:2.5, or else {literal}"
        )
    if text and not any(character.isalnum() for character in text):
        raise OptionError(f"{line!r} has no letter or digit")
    HotWord(text)  # Checked alone first, so that only a bad weight gets the hint below.
    try:
        return HotWord(text, float(parsed.weight.replace(",", ".")))
    except OptionError as error:
        raise OptionError(f"{error}; if the number is part of the text, {literal}") from None
