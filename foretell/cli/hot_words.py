"""Hot words as people write them: `TEXT` or `TEXT:WEIGHT`, on the command line or one a line in a file."""

import codecs
import re
from pathlib import Path

from foretell.api.errors import OptionError
from foretell.api.options import HotWord

# A leading zero, as in 10:05, is no weight.
_WEIGHTED = re.compile(r"(.*):\s*([+-]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+))", re.DOTALL)
_LINE_END = re.compile(r"\r\n|\r|\n")
_NOT_TEXT = re.compile("[\x00-\x08\x0e-\x1f\ud800-\udfff]")
_MAX_FILE_BYTES = 1 << 20
# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def parse_hot_word(entry: str, place: str) -> HotWord:
    """A number after the last colon is the weight; any other colon is text. Errors start with `place`."""
    entry = entry.strip()
    if _NOT_TEXT.search(entry):
        raise OptionError(f"{place}: a hot word must be plain text, in UTF-8 or in UTF-16 with its mark")
    match = _WEIGHTED.fullmatch(entry)
    try:
        return HotWord(match[1].strip(), float(match[2])) if match else HotWord(entry)
    except OptionError as error:
        hint = f"; if the number is part of the text, write {entry + ':1'!r}"
        raise OptionError(f"{place}: {error}{hint if match and 'weight' in str(error) else ''}") from None


def read_hot_words(path: Path) -> list[HotWord]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > _MAX_FILE_BYTES:
        raise OptionError(f"{path} is too large to be a list of hot words")
    encoding = next((name for name, marks in _MARKS.items() if data.startswith(marks)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        number = len(_LINE_END.split(data[: error.start].decode(encoding)))
        raise OptionError(
            f"{path}, line {number}: this is not {encoding.upper()}; save it as UTF-8"
        ) from None
    # Files that were joined have a mark at the start of each.
    lines = _LINE_END.split(text.replace("\ufeff", ""))
    return [parse_hot_word(line, f"{path}, line {n}") for n, line in enumerate(lines, 1) if line.strip()]
