"""The ways of decoding one utterance for its final: greedily, with a prompt, and by beam search."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from foretell.asr.language import Detection, LanguagePrior
from foretell.asr.segmenter import Utterance
from foretell.asr.whisper.audio import audio_positions, full_window
from foretell.asr.whisper.beam_search import OutOfRows, beam_search, rows_per_beam
from foretell.asr.whisper.drafts import DraftSources
from foretell.asr.whisper.model import DecodingOptions, Guard, Whisper
from foretell.asr.whisper.result import DecodingResult, ends_in_loop, is_runaway
from foretell.asr.whisper.timing import find_alignment
from foretell.decoding.generation import Generation
from foretell.decoding.jobs import Job, Meter
from foretell.models.whisper import WhisperState, Window

_FALLBACK_TEMPERATURES = (0.3, 0.6, 0.9)

T = TypeVar("T")


@dataclass(frozen=True)
class Hypothesis:
    """An earlier guess at an utterance's language and text, which the next decoding uses as its draft."""

    language: str
    tokens: list[int] = field(default_factory=list)
    settled: int = 0
    """How many leading tokens later partials must keep."""


@dataclass(frozen=True)
class DecodingTask:
    """Decodes one utterance. Its methods share the encoder's output, and hold KV rows only while they run."""

    whisper: Whisper
    utterance: Utterance
    options: DecodingOptions
    meter: Meter
    detections: dict[Window, Detection] = field(default_factory=dict)
    """For each window that `decode` has used."""
    _encoded: dict[Window, Tensor] = field(default_factory=dict)

    def detect_language(self, window: Window) -> Job[Detection]:
        def run(state: WhisperState) -> Job[Detection]:
            yield None
            return self._detect(state)

        return self._with_state(window, run)

    def decode(
        self, window: Window, hypothesis: Hypothesis, prior: LanguagePrior | None = None
    ) -> Job[DecodingResult]:
        """Decode greedily with no prompt: in the hypothesis's language or, given a prior, the likeliest."""
        run = partial(self._decode_with_fallback, window=window, hypothesis=hypothesis, prior=prior)
        return self._with_state(window, run)

    def decode_with_prompt(self, window: Window, plain: DecodingResult) -> Job[DecodingResult]:
        """`plain` is the result with no prompt. It is the draft, and a much longer text is given up."""

        def run(state: WhisperState) -> Job[DecodingResult]:
            sources = DraftSources(self.whisper, self.options, self.utterance, state, plain.language)
            drafter = yield from sources.drafter(plain.tokens, self.meter)
            guard = Guard(lambda tokens: len(tokens) > 2 * len(plain.tokens) + 16)
            generation = yield from self.whisper.generate(state, self.options, plain.language, drafter, guard)
            return self._result(state, window, plain.language, generation)

        return self._with_state(window, run)

    def beam_search(
        self, window: Window, options: DecodingOptions, greedy: DecodingResult
    ) -> Job[list[DecodingResult]]:
        """The hypotheses that ended, best first. Only a search that outgrows the likely rows gets more."""
        likely, most = rows_per_beam(self.whisper, options, greedy, self.utterance.seconds)

        def run(state: WhisperState) -> Job[list[DecodingResult]]:
            return [
                replace(
                    greedy,
                    tokens=beam.tokens[:-1],
                    logprobs=beam.logprobs,
                    ended=True,
                    token_starts=self._align(state, beam.features),
                    score=beam.score,
                )
                for beam in (yield from beam_search(self.whisper, state, options, greedy, self.meter, most))
            ]

        try:
            return (yield from self._with_state(window, run, options.beam_size * likely))
        except OutOfRows:
            return (yield from self._with_state(window, run, options.beam_size * most))

    def _with_state(
        self, window: Window, run: Callable[[WhisperState], Job[T]], beam_rows: int = 0
    ) -> Job[T]:
        samples = self.utterance.samples
        state = yield from self.whisper.encode(samples, window, beam_rows, self._encoded.get(window))
        try:
            self._encoded[window] = state.encoder_output
            return (yield from run(state))
        finally:
            self.whisper.decoder.release(state)

    def _detect(self, state: WhisperState) -> Detection:
        return self.whisper.detect_language(state, self.utterance, self.options.languages, self.meter)

    def _decode_with_fallback(
        self, state: WhisperState, window: Window, hypothesis: Hypothesis, prior: LanguagePrior | None
    ) -> Job[DecodingResult]:
        """Decode greedily. If that loops on the full window, sample at rising temperatures, as Whisper does.

        Detection costs no pass of its own: the first pass assumes the hypothesis's language, and detects the
        real one at the same time. If they differ, `Guard` stops the generation and it starts again.
        """
        whisper, options, detections = self.whisper, self.options.without_prompt(), self.detections
        retry, fitted = options.request.retry, window is not full_window()
        if window not in detections and whisper.draft_model:  # a wrong guess would waste its whole draft
            detections[window] = self._detect(state)

        def best_language() -> str:
            """The hypothesis's language, until a pass has put this window's detection in `detections`."""
            if prior is None or window not in detections:
                return hypothesis.language
            return detections[window].rank(prior)[0][0]

        def is_language_right(hidden: Tensor) -> bool:
            detections[window] = whisper.detection_from_hidden(hidden, self.utterance, options.languages)
            return best_language() == hypothesis.language

        def generate(language: str, temperature: float) -> Job[Generation]:
            sources = DraftSources(whisper, options, self.utterance, state, language)
            stop = ends_in_loop if fitted else sources.is_runaway
            if temperature == _FALLBACK_TEMPERATURES[-1]:  # no retry is left, so stop only when certain
                stop = partial(is_runaway, seconds=self.utterance.seconds)
            guard = Guard(stop if retry else None, None if window in detections else is_language_right)
            drafter = yield from sources.drafter(hypothesis.tokens, self.meter)
            return (yield from whisper.generate(state, options, language, drafter, guard, (), temperature))

        for temperature in (0.0, *(_FALLBACK_TEMPERATURES if retry and not fitted else ())):
            if temperature:
                self.meter.lossy.add("loop_retry")
            guess = best_language()
            generation = yield from generate(guess, temperature)
            if (language := best_language()) != guess:
                generation = yield from generate(language, temperature)
            result = self._result(state, window, language, generation)
            if not result.looped:
                break
        return result

    def _result(
        self, state: WhisperState, window: Window, language: str, generation: Generation
    ) -> DecodingResult:
        return DecodingResult(
            utterance=self.utterance,
            language=language,
            no_speech_prob=self.detections[window].no_speech_prob,
            language_probs=self.detections[window].probs,
            tokens=generation.output[:-1] if generation.ended else generation.output,
            logprobs=generation.logprobs,
            ended=generation.ended,
            token_starts=self._align(state, generation.features),
        )

    def _align(self, state: WhisperState, features: list[Tensor]) -> np.ndarray:
        positions = audio_positions(len(self.utterance.samples))
        return find_alignment(self.whisper.decoder.alignment_weights(state, torch.stack(features), positions))
