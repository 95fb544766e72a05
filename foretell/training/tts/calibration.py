"""Choosing the group size: the largest at which swapping tokens within a group adds few word errors.

The paper swaps tokens in finished speech. Here the acceptance rule swaps them during generation, because a
residual codec's later codebooks correct the earlier ones only if they are sampled after the swap.
"""

import logging
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from foretell.api.options import AudioFormat, ModelOptions, TranscribeOptions
from foretell.api.speak import SpeakOptions
from foretell.decoding.rules import Groups
from foretell.kernels import GroupTable
from foretell.pipelines.transcriber import Transcriber
from foretell.training.metrics import word_errors
from foretell.tts.codecs import CodecState
from foretell.tts.groups import build_groups, code_embeddings, find_thresholds
from foretell.tts.synthesis import Synthesizer
from foretell.tts.text import normalize_text

logger = logging.getLogger(__name__)

_GROUP_SIZES = (1, 4, 8, 16, 32, 64, 128, 256)
_MAX_CODEBOOK_SHARE = 1 / 64  # for one group: the test is too noisy to be trusted with larger ones
_MAX_ADDED_WER = 0.005


class Trial(NamedTuple):
    tokens_a_pass: float
    errors_a_word: float


def try_group_sizes(synthesizer: Synthesizer, phrases: Sequence[str], asr: ModelOptions) -> dict[int, Trial]:
    """Synthesize the phrases with groups of each size, and have a recognizer transcribe them."""
    model, draft_model, trials = synthesizer.model, synthesizer.draft_model, {}
    assert draft_model is not None
    embeddings, max_size = code_embeddings(model), max(_MAX_CODEBOOK_SHARE * model.layout.codebook_size, 1)
    with Transcriber(asr) as transcriber:
        for size in (size for size in _GROUP_SIZES if size <= max_size):
            groups = build_groups(embeddings.to(model.backend.device), find_thresholds(embeddings, size))
            draft_model.rules["groups"] = Groups(GroupTable(*groups, model.vocab_size), draft_model.depth)
            trials[size] = _run_trial(synthesizer, phrases, transcriber)
            logger.info("Groups of %d give %.2f tokens a pass and %.3f errors a word", size, *trials[size])
    return trials


def choose_group_size(trials: dict[int, Trial]) -> int:
    """One size's error rate is too noisy to go by, so it is read off a line fitted to all of them."""
    speeds, errors = np.array([*trials.values()]).T
    if not np.ptp(speeds) or errors.min() >= 1:  # groups gain nothing, or nothing is understood
        return 1
    added_errors = np.polyfit(speeds, errors, 1)[0] * (speeds - speeds[0])
    return max(size for size, added in zip(trials, added_errors, strict=True) if added <= _MAX_ADDED_WER)


def _run_trial(synthesizer: Synthesizer, phrases: Sequence[str], transcriber: Transcriber) -> Trial:
    model, codec = synthesizer.model, synthesizer.codec
    options = TranscribeOptions(languages=(model.layout.language, *["zh"] * ("CJK" in model.layout.scripts)))
    tokens = passes = errors = words = 0
    for seed, phrase in enumerate(phrases):
        generation = synthesizer.new_generation(phrase, SpeakOptions(accept="groups"), seed)
        while not generation.finished:
            synthesizer.loop.step([generation])
            passes += 1
        model.pool.release(generation.state.cache)
        samples = codec.decode(model.to_codes(generation.output), CodecState(), last=True).numpy()
        transcript = transcriber.transcribe(samples, options, AudioFormat(sample_rate=codec.sample_rate))
        reference, hypothesis = (_words(text, model.layout.language) for text in (phrase, transcript.text))
        tokens, words = tokens + len(generation.output), words + len(reference)
        errors += min(word_errors(reference, hypothesis), len(reference))
    return Trial(round(tokens / passes, 3), round(errors / max(words, 1), 4))


def _words(text: str, language: str) -> list[str]:
    """A Chinese character counts as a word."""
    return re.findall(r"[\u3400-\u9fff]|[^\W\u3400-\u9fff]+", normalize_text(text, language).casefold())
