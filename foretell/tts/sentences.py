"""Splitting text into sentences as it arrives."""

import re

MAX_CHARACTERS = 240  # a longer sentence is split at a comma, or else at a space

_LOOK_AHEAD = 16  # characters past the limit that may still show that a sentence ended before it
_BLOCK = r"(?:[-*+•] |\d{1,3}[.)] |[#|>]|```|~~~)"  # starts a line of Markdown that is not running text
_END = re.compile(
    r"""[.!?;…।؟]["'’”»)\]*_`]*(?=\s)|[。！？；]"""  # noqa: RUF001
    rf"|\n[ \t\r]*\n|\n(?=[ \t]{{0,8}}{_BLOCK})"
)
_NEVER_ENDS = re.compile(
    r"(?:\b(?:Mrs?|Ms|Dr|Prof|Rev|Gen|Sen|Gov|Capt|Lt|Sgt|Mt|St|vs|cf|e\.g|i\.e|z\.B|[A-HJ-Z])"
    r"|^[\s#*>]*\d+)\.$|&#?\w+;$"
)
_ENDS_BEFORE_A_CAPITAL = re.compile(
    r"\b(?:[a-z]\.[a-z]|Ph\.D|etc|approx|al|Inc|Ltd|Co|Corp|Jr|Sr|Ave|Rd|Blvd|No|Fig|Vol|pp?|min|sec|hrs?|ft|lbs?|oz"
    r"|Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)\.$"
)
_BREAKS = (re.compile(r"[,:](?=\s)|[，、]"), re.compile(r"\s"))  # noqa: RUF001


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
    ends = {match.end() for match in _END.finditer(text)}
    if line := re.match(rf"\s*{_BLOCK}.*\n", text):  # A heading or an item ends with its line.
        ends.add(line.end())
    for end in sorted(ends):
        if end > MAX_CHARACTERS or _NEVER_ENDS.search(text[:end].replace("\n", " ")):
            continue
        if not _ENDS_BEFORE_A_CAPITAL.search(text[:end].replace("\n", " ")):
            return end
        if not (following := text[end + 1 : end + 2]):
            return None
        if not (following.islower() or following.isdigit() or following in "$€£("):
            return end
    if len(text) < MAX_CHARACTERS + _LOOK_AHEAD:
        return None
    for pattern in _BREAKS:
        if breaks := [match.end() for match in pattern.finditer(text, MAX_CHARACTERS // 4, MAX_CHARACTERS)]:
            return breaks[-1]
    return MAX_CHARACTERS
