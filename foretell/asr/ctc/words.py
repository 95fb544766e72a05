"""Timed words and segments from a CTC model's labels."""

import math
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from foretell.api.events import Segment, Word
from foretell.asr.ctc.alphabet import Alphabet
from foretell.asr.ctc.search import align
from foretell.asr.recognizer import Recognized
from foretell.asr.segments import group


def describe(
    logprobs: np.ndarray, labels: Sequence[int], alphabet: Alphabet, start: float, hop: float, language: str
) -> Recognized:
    """A word lasts from its first label's first frame to its last label's last. Times are in seconds."""
    # The spaces at the ends are aligned too, or the first and last words would be stretched over them.
    spaced = [alphabet.space, *labels, alphabet.space]
    either = logprobs.copy()
    either[:, alphabet.space] = np.logaddexp(logprobs[:, alphabet.space], logprobs[:, alphabet.blank])
    path = align(np.pad(either, ((1, 1), (0, 0)), constant_values=-1e3), spaced, alphabet.blank)
    assert path is not None, "the labels came from these frames"
    path = path[1:-1]

    words = []
    for is_space, run in groupby(range(len(spaced)), key=lambda index: spaced[index] == alphabet.space):
        indices = list(run)
        frames = np.flatnonzero((path >= indices[0]) & (path <= indices[-1]))
        if not is_space and len(frames) and (text := alphabet.spell(spaced[index] for index in indices)):
            confidence = math.exp(logprobs[frames, np.take(spaced, path[frames])].mean())
            begins, ends = (round(start + hop * int(frame), 3) for frame in (frames[0], frames[-1] + 1))
            words.append(Word(word=text, start=begins, end=ends, confidence=round(confidence, 4)))
    segments = [
        Segment(
            text=" ".join(word.word for word in words[first:last]),
            start=words[first].start,
            end=words[last - 1].end,
            confidence=_mean(words[first:last]),
            language=language,
        )
        for first, last in group(words)
    ]
    return Recognized(words, segments, _mean(words)) if words else Recognized()


def _mean(words: Sequence[Word]) -> float:
    return round(math.exp(sum(math.log(max(word.confidence, 1e-4)) for word in words) / len(words)), 4)
