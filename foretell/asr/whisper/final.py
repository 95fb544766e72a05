"""An utterance's final text: the fitted window first, and the guard's retries when that looks wrong."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from foretell.asr.segmenter import Utterance
from foretell.asr.whisper import beam
from foretell.asr.whisper.alignment import align
from foretell.asr.whisper.drafts import Drafts
from foretell.asr.whisper.model import Identity, Request, Whisper
from foretell.asr.whisper.partial import Hypothesis
from foretell.asr.whisper.reading import Reading, ends_in_loop, is_runaway
from foretell.asr.whisper.window import audio_positions, fitted_window, full_window
from foretell.decoding.engine import Job, Meter
from foretell.decoding.generation import Generation
from foretell.models.whisper.decoder import WhisperState
from foretell.models.whisper.encoder import Window

_RETRY_TEMPERATURES = (0.3, 0.6, 0.9)
_UNREAD = 1.5  # seconds of speech under one token; less is often a laugh or a long number
_MOST_SPLITS = 2
_MOST_SEARCHES = 4
_GROWTH, _SPARE_BYTES = 1.1, 10  # how far hot words may lengthen the greedy text

Ranking = list[Reading]
"""Readings of the same audio, best first. There is one, unless there was a beam search."""


def recognize(
    whisper: Whisper,
    utterance: Utterance,
    request: Request,
    meter: Meter,
    hypothesis: Hypothesis,
    splits: int = _MOST_SPLITS,
) -> Job[list[Ranking]]:
    """One ranking as a rule, none for noise, and several if the utterance had to be read in parts."""
    if request.trimmed:
        meter.lossy.add("trimmed_prompt")
    ranking = yield from _Reader(whisper, utterance, request, meter).read_with_guard(hypothesis)
    if not ranking:
        return []
    # On any window Whisper may skip a sentence, most often after a change of speaker, or run out of
    # positions in a dense script. It does neither on shorter pieces.
    incomplete = not ranking[0].ended or max(ranking[0].spans) > _UNREAD
    if not (incomplete and request.options.retry and splits and utterance.seconds > 2 * _UNREAD):
        return [ranking]
    meter.lossy.add("split_retry")
    rankings = []
    for half in utterance.halves():
        rankings += yield from recognize(
            whisper, half, request, meter, Hypothesis(ranking[0].language), splits - 1
        )
    return rankings or [ranking]


@dataclass(frozen=True)
class _Reader:
    whisper: Whisper
    utterance: Utterance
    request: Request
    meter: Meter

    def read_with_guard(self, hypothesis: Hypothesis) -> Job[Ranking]:
        options = self.request.options
        window = fitted_window(len(self.utterance.samples)) if options.window == "fit" else full_window()
        if window is not full_window():
            greedy, ranking = yield from self._read(window, hypothesis)
            if not self._fails(greedy, window):
                self.meter.lossy.add("fitted_window")
                return ranking
            self.meter.lossy.add("window_retry")
            hypothesis = Hypothesis(greedy.language, greedy.tokens)
        return (yield from self._read(full_window(), hypothesis))[1]

    def _fails(self, greedy: Reading, window: Window) -> bool:
        fitted = window is not full_window()
        return fitted and self.request.options.retry and greedy.doubtful and not greedy.is_noise

    def _read(self, window: Window, hypothesis: Hypothesis) -> Job[tuple[Reading, Ranking]]:
        """The greedy reading alone decides whether this is speech, so no hot word turns noise into text."""
        whisper, request = self.whisper, self.request
        spare = request.beam * beam.lane_rows(whisper, request, self.utterance.seconds) * (request.beam > 1)
        state = yield from whisper.hear(self.utterance.samples, window, spare)
        try:
            greedy = yield from self._write(state, hypothesis, fitted=window is not full_window())
            if greedy.is_noise:
                return greedy, []
            wordless = not any(map(str.isalnum, whisper.vocabulary.decode(greedy.tokens)))
            if not spare or wordless or self._fails(greedy, window):
                return greedy, [greedy]
            return greedy, (yield from self._search(state, greedy))
        finally:
            whisper.decoder.release(state)

    def _search(self, state: WhisperState, greedy: Reading) -> Job[Ranking]:
        """A search gains by leaving speech unread, and a bonus by adding words. Such readings are refused."""
        request = self.request
        if request.boost:
            self.meter.lossy.add("hot_words")
        most = _GROWTH * self._length(greedy) + _SPARE_BYTES if request.boost else math.inf
        for _ in range(_MOST_SEARCHES if request.boost else 1):
            ranking = []
            for found in (yield from beam.search(self.whisper, state, request, greedy, self.meter)):
                timed = replace(greedy, ended=True, starts=self._align(state, found.features))
                reading = replace(timed, tokens=found.tokens[:-1], logprobs=found.logprobs, score=found.score)
                if self._length(reading) <= most and (greedy.doubtful or not reading.doubtful):
                    ranking.append(reading)
            if ranking:
                return ranking
            request = replace(request, boost=request.boost.halved())
        return [greedy]

    def _write(self, state: WhisperState, hypothesis: Hypothesis, fitted: bool) -> Job[Reading]:
        """Decode greedily. On the full window, go on to each temperature for as long as the text loops."""
        whisper, request, meter = self.whisper, self.request, self.meter
        found: list[Identity] = []
        if request.context or whisper.small:  # the start token is not first, or a wrong guess would be dear
            found.append(whisper.identify(state, request.languages, meter))

        def vet(hidden: Tensor) -> bool:
            found.append(whisper.identity(hidden, request.languages))
            return found[0].language == hypothesis.language

        def attempt(temperature: float) -> Job[Generation]:
            """Until the language is known it is guessed, and the text's first pass checks the guess."""
            language = found[0].language if found else hypothesis.language
            drafts = Drafts(whisper, request, self.utterance, state, language)
            should_stop = ends_in_loop if fitted else drafts.is_runaway
            if temperature == _RETRY_TEMPERATURES[-1]:  # no retry is left, so the draft must not stop it
                should_stop = partial(is_runaway, seconds=self.utterance.seconds)
            return (
                yield from whisper.write(
                    state,
                    request,
                    language,
                    drafter=(yield from drafts.drafter(hypothesis.tokens, 0, meter)),
                    should_stop=should_stop if request.options.retry else None,
                    temperature=temperature,
                    vet=None if found else vet,
                )
            )

        for temperature in (0.0, *(_RETRY_TEMPERATURES if request.options.retry and not fitted else ())):
            if temperature:
                meter.lossy.add("loop_retry")
            guessed = not found
            generation = yield from attempt(temperature)
            if guessed and found[0].language != hypothesis.language:
                generation = yield from attempt(temperature)
            tokens = generation.output[:-1] if generation.ended else generation.output
            starts, (language, _, no_speech) = self._align(state, generation.features), found[0]
            reading = Reading(
                self.utterance, language, no_speech, tokens, generation.logprobs, generation.ended, starts
            )
            if not reading.looped:
                break
        return reading

    def _length(self, reading: Reading) -> int:
        return sum(len(self.whisper.vocabulary.spell(token)) for token in reading.tokens)

    def _align(self, state: WhisperState, features: list[Tensor]) -> np.ndarray:
        positions = audio_positions(len(self.utterance.samples))
        return align(self.whisper.decoder.alignment(state, torch.stack(features), positions))
