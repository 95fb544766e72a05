"""Word times for a CTC model's labels, by forced alignment."""

import math
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from foretell.api.events import Word
from foretell.asr.ctc.tokenizer import CtcTokenizer
from foretell.asr.recognizer import RecognitionResult, result_from_words


def forced_align(logprobs: np.ndarray, labels: Sequence[int], blank: int) -> np.ndarray | None:
    """The Viterbi path for `labels`: for each frame, the index of its label, or -1 for a blank.

    None if there are too few frames.
    """
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels
    skips = np.full(len(states), -np.inf)  # a blank may be skipped between two different labels
    skips[2:][states[2:] != states[:-2]] = 0
    backpointers = np.zeros((len(logprobs), len(states)), dtype=np.int8)
    best, options = np.full(len(states) + 2, -np.inf), np.empty((3, len(states)))
    best[2] = 0
    for time, frame in enumerate(logprobs):
        options[0], options[1], options[2] = best[2:], best[1:-1], best[:-2] + skips
        backpointers[time] = options.argmax(0)
        best[2:] = options.max(0) + frame[states]
    state = len(states) - 1 - int(best[-2] > best[-1])
    if best[state + 2] == -np.inf:
        return None
    path = np.empty(len(logprobs), dtype=np.int64)
    for time in reversed(range(len(logprobs))):
        path[time] = state
        state -= int(backpointers[time, state])
    return np.where(path % 2, path // 2, -1)


def timed_words(
    logprobs: np.ndarray,
    labels: Sequence[int],
    tokenizer: CtcTokenizer,
    offset: float,
    hop: float,
    language: str,
    limit: float = math.inf,
) -> RecognitionResult:
    """A word lasts from its first label's first frame to its last label's last.

    Times are in seconds. Any frames after `limit` are padding, so no word ends later.
    """
    # A space is aligned at each end too, or the first and last words would be stretched over the silence.
    space, blank = tokenizer.space, tokenizer.blank
    spaced = [space, *labels, space]
    merged = logprobs.copy()
    merged[:, space] = np.logaddexp(logprobs[:, space], logprobs[:, blank])
    path = forced_align(np.pad(merged, ((1, 1), (0, 0)), constant_values=-1e3), spaced, blank)
    assert path is not None, "the labels came from these frames"
    path = path[1:-1]

    words = []
    for is_space, run in groupby(range(len(spaced)), key=lambda index: spaced[index] == space):
        indices = list(run)
        frames = np.flatnonzero((path >= indices[0]) & (path <= indices[-1]))
        if not is_space and len(frames) and (text := tokenizer.decode(spaced[index] for index in indices)):
            confidence = math.exp(logprobs[frames, np.take(spaced, path[frames])].mean())
            end = round(min(offset + hop * int(frames[-1] + 1), limit), 3)
            start = round(min(offset + hop * int(frames[0]), end - hop), 3)
            words.append(Word(word=text, start=start, end=end, confidence=round(confidence, 4)))
    return result_from_words(words, language)
