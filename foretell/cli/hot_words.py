"""Hot words as people type them and spreadsheets export them: one phrase an entry, with an optional weight.

An entry that has two likely readings is refused, and the message shows how to write each.
"""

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
_WEIGHTED = re.compile(rf'(.*?)(?P<mark> *[:=,;|\t][ \t]*)(?P<quote>"?)(?P<weight>{_NUMBER})(?P=quote)')
_WEIGHT_ALONE = re.compile(r'(?:"")?[,;|] *"?(?:10|\d)(?:[.,]\d+)?"?')  # after an empty first cell
_THOUSANDS = re.compile(r"(?<![\d.])\d{1,3}(?:,\d{3})+(?!\d)")
_LIST_MARK = re.compile(r"[;|\t]|(?<!\d),|,(?!\d)|\s#")
_NOT_TEXT = re.compile("[\x00-\x08\x0a-\x1f\ud800-\udfff]")
_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\u00ad]")
_COMMENT = re.compile(r"#+(?:\s|$)|sep=.$")
_BULLET = re.compile(r"[-*\u2022\u2013]\s+")
_NUMBERING = re.compile(r"\d+[.)]\s+")
_HEADER = re.compile(
    r'"?(?:hot[ _-]?word|key[ _-]?word|word|phrase|term|text|name)s?"?'
    r'(?P<second> *[:,;|\t]\s*"?(?:weight|boost|score)s?"?)?',
    re.IGNORECASE,
)


class _Entry(NamedTuple):
    place: str
    """Where it was typed, for error messages."""
    line: str


class _Split(NamedTuple):
    text: str
    mark: str = ""
    """What stands before the weight, with its spaces and any opening quote. Empty if there is no weight."""
    weight: str = "1"
    quoted: bool = False

    @property
    def doubtful(self) -> bool:
        """Whether the "weight" may be the end of the text, as in `16:9`, `John 3:5` or `Python 3,5`."""
        bare = self.mark in (":", ",") and self.weight.isdecimal() and not self.quoted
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
        _Entry(f"{path}, line {number}", line.strip())
        for number, line in enumerate(_INVISIBLE.sub("", text).splitlines(), 1)
        if _trim(line) and not _COMMENT.match(line.strip())
    ]
    if entries and (header := _HEADER.fullmatch(_trim(entries[0].line).translate(_TO_ASCII))):
        place, line = entries.pop(0)
        if not header["second"]:
            raise OptionError(
                f"{place}: {line!r} looks like a header; delete it, or for a hot word write {_trim(line)}:1"
            )
    if len(entries) > MAX_HOT_WORDS:
        raise OptionError(f"{entries[MAX_HOT_WORDS].place}: there may be at most {MAX_HOT_WORDS} hot words")
    # One numbered line may be a name, such as 1. FC Kaiserslautern.
    numbered = len(entries) > 1 and all(_NUMBERING.match(entry.line) for entry in entries)
    marker = _NUMBERING if numbered else _BULLET
    return _parse([_Entry(p, line[m.end() :] if (m := marker.match(line)) else line) for p, line in entries])


def _parse(entries: Sequence[_Entry]) -> list[HotWord]:
    for place, line in entries:
        if _NOT_TEXT.search(line.strip()):
            raise OptionError(f"{place}: a hot word must be one line of plain text, in UTF-8")
        if len(line) > _MAX_ENTRY_CHARACTERS:
            raise OptionError(f"{place}: a hot word's length may be at most {MAX_HOT_WORD_CHARACTERS}")
        if _WEIGHT_ALONE.fullmatch(line.strip()):
            raise OptionError(f"{place}: {line!r} has a weight and no hot word")
    splits = [_split(_trim(_INVISIBLE.sub("", entry.line))) for entry in entries]
    # The marks that clearly bring a weight in this list also settle its doubtful entries.
    marks = {split.mark.strip(" ") for split in splits if not split.doubtful}
    words = []
    for (place, line), split in zip(entries, splits, strict=True):
        try:
            words.append(_hot_word(_trim(line), split, marks))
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


def _split(line: str) -> _Split:
    """Separate the text from a number at the end that may be its weight."""
    if (inside := _unquote(line)) is not None:
        # A spreadsheet puts quotes around the single cell Lyon:2,5.
        split = _split(inside)
        weighted = split.mark.strip() == ":" and not split.doubtful
        return split._replace(quoted=True) if weighted else _Split(inside, quoted=True)
    # The commas in a number such as 10,000 are hidden, since they bring no weight.
    narrow = _THOUSANDS.sub(lambda number: number[0].replace(",", "0"), line.translate(_TO_ASCII))
    if (match := _WEIGHTED.fullmatch(narrow)) is None:
        return _Split(line)
    text, mark = line[: match.end(1)], match["mark"] + match["quote"]
    weight = line[slice(*match.span("weight"))].translate(_TO_ASCII)
    if (inside := _unquote(text.strip())) is not None:
        return _Split(inside, mark, weight, quoted=True)
    split = _Split(text, mark, weight)
    # No weight is written like the end of 3:16 or 10:05.
    if split.doubtful and (float(weight) > MAX_HOT_WORD_WEIGHT or weight != str(int(weight))):
        return _Split(line)
    return split


def _hot_word(line: str, split: _Split, marks: set[str]) -> HotWord:
    text = unicodedata.normalize("NFC", " ".join(split.text.split()))
    literal = f'write "{line.strip(chr(34))}":1, with the quotes'
    if not split.quoted and (_LIST_MARK.search(split.text.translate(_TO_ASCII)) or text.count('"') % 2):
        raise OptionError(
            f"{line!r} is not one hot word and its weight; give each hot word a line or flag of its own,"
            f' start a header or note with "# ", or if it is one phrase write "{text}", with the quotes'
        )
    if split.doubtful and (split.mark not in marks or text.isdecimal()):
        raise OptionError(
            f"{line!r} may end in a weight or not; write {text}: {split.weight} if it does, or else {literal}"
        )
    if re.fullmatch(r".*,\d{3}.*", split.weight) or ("," in split.weight and split.mark == ","):
        raise OptionError(
            f"the weight in {line!r} is not clear; write it as in {text}:2.5, or else {literal}"
        )
    if text and not any(character.isalnum() for character in text):
        raise OptionError(f"{line!r} has no letter or digit")
    HotWord(text)  # Checked alone first, so that only a bad weight gets the hint below.
    try:
        return HotWord(text, float(split.weight.replace(",", ".")))
    except OptionError as error:
        raise OptionError(f"{error}; if the number is part of the text, {literal}") from None
