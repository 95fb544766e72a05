"""Chooses the groups' thresholds: the largest groups within which tokens can be swapped almost unheard.

The paper swaps tokens in finished speech. Here the acceptance rule swaps them as the model speaks, because a
residual codec's later slots correct the earlier ones only if they are drawn after the swap.
"""

import logging
import re
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np
from torch import Tensor

from foretell.api.errors import InputError
from foretell.api.speak import SpeakOptions
from foretell.decoding.rules import Groups
from foretell.kernels import GroupTable
from foretell.tts import groups
from foretell.tts.reading import read_aloud
from foretell.tts.synthesis import Synthesizer

logger = logging.getLogger(__name__)

Hear = Callable[[Tensor, int], str]
"""From samples and their rate to text."""

_SIZES = (1, 8, 16, 32, 64, 128, 256)
_LEAST_GROUPS = 64  # that would fill a codebook: the test is too noisy to be trusted with larger ones
_MOST_ADDED = 0.02  # errors a word


class Trial(NamedTuple):
    tokens_a_pass: float
    errors_a_word: float


def calibrate(synthesizer: Synthesizer, phrases: Sequence[str], hear: Hear) -> tuple[int, dict[int, Trial]]:
    """The size to keep, and how each did. `synthesizer` has the drafter."""
    model, rules, trials = synthesizer.model, synthesizer.drafts.rules, {}
    vectors, depth = groups.directions(model), rules["groups"].draft_size
    assert depth is not None
    for size in (size for size in _SIZES if size == 1 or size * _LEAST_GROUPS <= model.layout.size):
        table = GroupTable(
            *groups.build(vectors.to(model.backend.device), groups.thresholds_for(vectors, size)),
            model.vocabulary,
        )
        rules["groups"] = Groups(table, depth)
        trials[size] = trial = _try(synthesizer, phrases, hear)
        logger.info("Groups of %d give %.2f tokens a pass and %.3f errors a word", size, *trial)
    return choose(trials), trials


def choose(trials: dict[int, Trial]) -> int:
    """One size's errors are too noisy to go by, so they are read off a line through all."""
    speeds, errors = np.array([*trials.values()]).T
    if not np.ptp(speeds) or errors.min() >= 1:  # groups gain nothing, or nothing is understood
        return 1
    added = np.polyfit(speeds, errors, 1)[0] * (speeds - speeds[0])
    return max(size for size, cost in zip(trials, added, strict=True) if cost <= _MOST_ADDED)


def _try(synthesizer: Synthesizer, phrases: Sequence[str], hear: Hear) -> Trial:
    model, codec, slots = synthesizer.model, synthesizer.codec, synthesizer.model.layout.slots
    tokens = passes = errors = said = 0
    for seed, phrase in enumerate(phrases):
        generation = synthesizer.begin(phrase, None, SpeakOptions(), seed)
        while not generation.finished:
            synthesizer.loop.step([generation])
            passes += 1
        model.pool.release(generation.state.cache)
        codes = model.codes(generation.output[: (len(generation.output) - generation.ended) // slots * slots])
        heard = hear(codec.start().push(codes, last=True), codec.sample_rate)
        words = [_words(text, model.layout.scripts) for text in (phrase, heard)]
        tokens, said = tokens + len(generation.output), said + len(words[0])
        errors += min(_changes(*words), len(words[0]))
    return Trial(round(tokens / passes, 3), round(errors / max(said, 1), 4))


def _words(text: str, scripts: tuple[str, ...]) -> list[str]:
    try:
        text = read_aloud(text, scripts)
    except InputError:
        return []
    return re.findall(r"[\u3400-\u9fff]|[^\W\u3400-\u9fff]+", text.casefold())


def _changes(before: list[str], after: list[str]) -> int:
    edits = SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    return sum(max(b - a, d - c) for kind, a, b, c, d in edits if kind != "equal")
