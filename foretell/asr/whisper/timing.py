"""Word times, from cross-attention by dynamic time warping.

Two steps differ from Whisper's own code. The median filter runs on the mean of the heads, not on each head.
And the standard deviation has a floor: without one, audio that no token attended to is scaled up into noise
that outweighs the real peaks, and that is the case which the guard needs the alignment for.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from foretell.api.events import Segment, Word
from foretell.api.options import SAMPLE_RATE
from foretell.asr.segments import split_segments
from foretell.asr.whisper.audio import SAMPLES_PER_POSITION
from foretell.asr.whisper.result import DecodingResult
from foretell.asr.whisper.tokenizer import WordSpan

_MEDIAN_WIDTH = 7
_MIN_STD = 3e-3
_POSITION_SECONDS = SAMPLES_PER_POSITION / SAMPLE_RATE


def find_alignment(attention: Tensor) -> np.ndarray:
    """Each token's start, in seconds from the utterance's. `attention` is [heads, tokens, positions]."""
    centred = attention - attention.mean(1, keepdim=True)
    std = centred.square().mean(1, keepdim=True).sqrt_().clamp_min_(_MIN_STD)
    matrix = _median_filter(centred.div_(std).mean(0).numpy())
    starts: np.ndarray = dtw(-matrix) * _POSITION_SECONDS
    return starts


def _median_filter(matrix: np.ndarray) -> np.ndarray:
    """A running median along each row, by an odd-even sort of shifted copies, which NumPy vectorises."""
    padded = np.pad(matrix, ((0, 0), (_MEDIAN_WIDTH // 2,) * 2), mode="reflect")
    copies = [padded[:, shift : shift + matrix.shape[1]] for shift in range(_MEDIAN_WIDTH)]
    for sweep in range(_MEDIAN_WIDTH):
        for i in range(sweep % 2, _MEDIAN_WIDTH - 1, 2):
            copies[i : i + 2] = np.minimum(copies[i], copies[i + 1]), np.maximum(copies[i], copies[i + 1])
    return copies[_MEDIAN_WIDTH // 2]


def dtw(cost: np.ndarray) -> np.ndarray:
    """The column at which the cheapest monotonic path from corner to corner enters each row."""
    rows, columns = cost.shape
    cumulative = np.cumsum(cost, axis=1, dtype=np.float64)
    # totals[i, j + 1] is the cheapest path to (i - 1, j). A path enters a row once and then runs along it,
    # so a whole row is one running minimum.
    totals = np.full((rows + 1, columns + 1), np.inf)
    totals[0, 0] = 0
    entries = cost - cumulative
    for i in range(rows):
        entries[i] += np.minimum(totals[i, :-1], totals[i, 1:])
        totals[i + 1, 1:] = cumulative[i] + np.minimum.accumulate(entries[i])

    starts, column = np.zeros(rows, dtype=np.int64), columns - 1
    for i in reversed(range(rows)):
        starts[i] = column = int(entries[i, : column + 1].argmin())
        if totals[i, column] < totals[i, column + 1]:
            column -= 1
    return starts


def timed_words(result: DecodingResult, spans: Sequence[WordSpan]) -> tuple[list[Word], list[Segment]]:
    """Give a result's words their times and confidence, and group them into segments."""

    def confidence(start: int, end: int) -> float:
        return round(math.exp(sum(result.logprobs[start:end]) / (end - start)), 4)

    words = [
        Word(word=span.text.strip(), start=start, end=end, confidence=confidence(span.start, span.end))
        for span, (start, end) in zip(spans, _word_times(result, spans), strict=True)
    ]
    segments = [
        Segment(
            text="".join(span.text for span in spans[first:last]).strip(),
            start=words[first].start,
            end=words[last - 1].end,
            confidence=confidence(spans[first].start, spans[last - 1].end),
            language=result.language,
        )
        for first, last in split_segments(words)
    ]
    return words, segments


def _word_times(result: DecodingResult, spans: Sequence[WordSpan]) -> Iterator[tuple[float, float]]:
    """The alignment spreads pauses over the words beside them, so each is trimmed to its voiced frames."""
    token_starts = [*result.token_starts.tolist(), result.utterance.seconds]
    for span in spans:
        yield result.utterance.trim_to_speech(token_starts[span.start], token_starts[span.spoken_end])
