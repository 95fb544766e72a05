"""Grouping a reading's tokens into timed words."""

import codecs
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from foretell.api.events import Segment, Word
from foretell.api.options import SAMPLE_RATE
from foretell.asr.script import ChineseScript
from foretell.asr.segmenter import FRAME_SECONDS
from foretell.asr.segments import group
from foretell.asr.whisper.reading import Reading
from foretell.asr.whisper.vocabulary import Vocabulary

_CLOSING = re.compile(r"\s*[.,?!:;…»]+")


@dataclass
class Piece:
    """A word as the model wrote it, with any space before it."""

    text: str
    first: int
    """Its tokens are `[first, last)`; those from `spoken` on are punctuation."""
    spoken: int
    last: int


def split_words(tokens: Sequence[int], vocabulary: Vocabulary, spaced: bool) -> list[Piece]:
    """A word starts at a space, or at any whole character in a script that has no spaces."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
    pieces: list[Piece] = []
    first, text = 0, ""
    for index, token in enumerate(tokens):
        text += decoder.decode(vocabulary.spell(token))
        if decoder.getstate()[0] and index + 1 < len(tokens):
            continue  # in the middle of a character
        lettered = any(character.isalnum() for character in text)
        previous = pieces[-1] if pieces else None
        if previous is not None and _CLOSING.fullmatch(text):
            starts = False  # French puts a space before it
        elif previous is not None and previous.spoken > previous.first:
            latin = previous.text[-1:].isascii() and text.isascii()
            starts = text[:1].isspace() or (lettered and not spaced and not latin)
        else:
            starts = previous is None  # opening punctuation belongs to the word after it
        if starts or previous is None:
            pieces.append(Piece("", first, first, first))
        pieces[-1].text += text
        pieces[-1].last = first = index + 1
        if lettered:
            pieces[-1].spoken = first
        text = ""
    if len(pieces) > 1 and pieces[-1].spoken == pieces[-1].first:
        closing = pieces.pop()
        pieces[-1].text, pieces[-1].last = pieces[-1].text + closing.text, closing.last
    return [piece for piece in pieces if piece.spoken > piece.first]


def describe(
    reading: Reading, vocabulary: Vocabulary, spaced: bool, script: ChineseScript
) -> tuple[list[Word], list[Segment]]:
    pieces = split_words(reading.tokens, vocabulary, spaced)
    for piece, text in zip(pieces, script.convert([p.text for p in pieces], reading.language), strict=True):
        piece.text = text

    def confidence(first: int, last: int) -> float:
        return round(math.exp(sum(reading.logprobs[first:last]) / (last - first)), 4)

    words = [
        Word(word=p.text.strip(), start=start, end=end, confidence=confidence(p.first, p.last))
        for p, (start, end) in zip(pieces, _times(reading, pieces), strict=True)
    ]
    segments = [
        Segment(
            text="".join(piece.text for piece in pieces[first:last]).strip(),
            start=words[first].start,
            end=words[last - 1].end,
            confidence=confidence(pieces[first].first, pieces[last - 1].last),
            language=reading.language,
        )
        for first, last in group(words)
    ]
    return words, segments


def _times(reading: Reading, pieces: Sequence[Piece]) -> Iterator[tuple[float, float]]:
    """Warping spreads pauses over the words beside them, so each word is trimmed to its voiced frames."""
    utterance = reading.utterance
    starts, voiced = [*reading.starts.tolist(), utterance.seconds], utterance.voiced.tolist()
    offset = utterance.start / SAMPLE_RATE
    for piece in pieces:
        start, end = starts[piece.first], starts[piece.spoken]
        frames = range(int(start / FRAME_SECONDS), min(math.ceil(end / FRAME_SECONDS), len(voiced)))
        if inside := [frame for frame in frames if voiced[frame]]:
            start, end = max(start, inside[0] * FRAME_SECONDS), min(end, (inside[-1] + 1) * FRAME_SECONDS)
        yield round(offset + start, 3), round(offset + max(start, end), 3)
