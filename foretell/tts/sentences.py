"""Cuts text into sentences as it arrives. How it is cut into pieces on the way makes no difference."""

import re

MAX_CHARACTERS = 240
"""A longer sentence is cut at a comma, or else at a space."""

_END = re.compile(r"""[.!?;…]["'’”)\]*_]*(?=\s)|[。！？；]|\n[ \t\r]*\n|\n(?=[-*•] |\d+\. |#)""")  # noqa: RUF001
_ABBREVIATION = re.compile(r"(?:\b(?:Mrs?|Ms|Dr|Prof|St|vs|e\.g|i\.e|[A-HJ-Z])|^\s*\d+)\.$")
_BREAKS = (re.compile(r"[,:](?=\s)|[，、]"), re.compile(r"\s"))  # noqa: RUF001
_LOOK_AHEAD = 16  # characters past the limit that may still decide an end before it


class Splitter:
    def __init__(self) -> None:
        self._text = ""

    def push(self, piece: str) -> list[str]:
        """The sentences that are now whole. One that ends in a full stop waits for the next character."""
        text, start, sentences = self._text + piece, 0, []
        while (length := _first_length(text[start : start + MAX_CHARACTERS + _LOOK_AHEAD])) is not None:
            sentences.append(text[start : start + length].strip())
            start += length
        self._text = text[start:]
        return [sentence for sentence in sentences if sentence]

    def flush(self) -> list[str]:
        rest, self._text = self._text.strip(), ""
        return [rest] if rest else []


def _first_length(text: str) -> int | None:
    for match in _END.finditer(text):
        if match.end() <= MAX_CHARACTERS and not _ABBREVIATION.search(text[: match.end()]):
            return match.end()
    if len(text) < MAX_CHARACTERS + _LOOK_AHEAD:
        return None
    for pattern in _BREAKS:
        if ends := [match.end() for match in pattern.finditer(text, MAX_CHARACTERS // 4, MAX_CHARACTERS)]:
            return ends[-1]
    return MAX_CHARACTERS
