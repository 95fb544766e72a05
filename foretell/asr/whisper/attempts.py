"""The ways of decoding one utterance. They share the encoder's output, and each frees its KV memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from foretell.asr.language import Detection, Prior
from foretell.asr.segmenter import Utterance
from foretell.asr.whisper import beam
from foretell.asr.whisper.alignment import align
from foretell.asr.whisper.drafts import Drafts
from foretell.asr.whisper.model import Request, Whisper
from foretell.asr.whisper.partial import Hypothesis
from foretell.asr.whisper.reading import Reading, ends_in_loop, is_runaway
from foretell.asr.whisper.window import audio_positions, full_window
from foretell.decoding.engine import Job, Meter
from foretell.decoding.generation import Generation
from foretell.models.whisper import WhisperState, Window

_RETRY_TEMPERATURES = (0.3, 0.6, 0.9)

T = TypeVar("T")


@dataclass(frozen=True)
class Attempts:
    whisper: Whisper
    utterance: Utterance
    request: Request
    meter: Meter
    detections: dict[Window, Detection] = field(default_factory=dict)
    """For each window that has been decoded."""
    _encoded: dict[Window, Tensor] = field(default_factory=dict)

    def detect(self, window: Window) -> Job[Detection]:
        def run(state: WhisperState) -> Job[Detection]:
            yield None
            return self.whisper.detect_language(state, self.utterance, self.request.languages, self.meter)

        return self._with_state(window, run)

    def detect_and_decode(self, window: Window, hypothesis: Hypothesis, prior: Prior) -> Job[Reading]:
        """`decode` in the likeliest language. `hypothesis` gives a first guess at it, and the draft."""
        return self._with_state(window, lambda state: self._greedy(state, window, hypothesis, prior))

    def decode(self, window: Window, language: str, draft: Sequence[int] = ()) -> Job[Reading]:
        """Decode greedily with no prompt."""
        hypothesis = Hypothesis(language, list(draft))
        return self._with_state(window, lambda state: self._greedy(state, window, hypothesis, None))

    def decode_with_prompt(self, window: Window, plain: Reading) -> Job[Reading]:
        """`plain` is the reading with no prompt. It is the draft, and a much longer text is given up."""

        def run(state: WhisperState) -> Job[Reading]:
            drafts = Drafts(self.whisper, self.request, self.utterance, state, plain.language)
            generation = yield from self.whisper.write(
                state,
                self.request,
                plain.language,
                drafter=(yield from drafts.drafter(plain.tokens, 0, self.meter)),
                should_stop=lambda tokens: len(tokens) > 2 * len(plain.tokens) + 16,
            )
            return self._reading(state, window, plain.language, generation)

        return self._with_state(window, run)

    def search(self, window: Window, request: Request, greedy: Reading) -> Job[list[Reading]]:
        """Beam search, best first."""

        def run(state: WhisperState) -> Job[list[Reading]]:
            return [
                replace(
                    greedy,
                    tokens=found.tokens[:-1],
                    logprobs=found.logprobs,
                    ended=True,
                    starts=self._align(state, found.features),
                    score=found.score,
                )
                for found in (yield from beam.search(self.whisper, state, request, greedy, self.meter))
            ]

        rows = request.beam * beam.lane_rows(self.whisper, request, self.utterance.seconds)
        return self._with_state(window, run, rows)

    def _with_state(
        self, window: Window, run: Callable[[WhisperState], Job[T]], spare_rows: int = 0
    ) -> Job[T]:
        state = yield from self.whisper.hear(
            self.utterance.samples, window, spare_rows, self._encoded.get(window)
        )
        try:
            self._encoded[window] = state.encoder_output
            return (yield from run(state))
        finally:
            self.whisper.decoder.release(state)

    def _greedy(
        self, state: WhisperState, window: Window, hypothesis: Hypothesis, prior: Prior | None
    ) -> Job[Reading]:
        """With a `prior`, the language is detected. On the full window, a loop is retried by sampling."""
        whisper, request, detections = self.whisper, self.request.without_prompt(), self.detections
        retry, fitted = request.options.retry, window is not full_window()
        if window not in detections and whisper.small:  # a wrong guess would waste the small model's draft
            detections[window] = whisper.detect_language(state, self.utterance, request.languages, self.meter)

        def language() -> str:
            """Until the text's first pass has detected the language, it is the hypothesis's."""
            if prior is None or window not in detections:
                return hypothesis.language
            return detections[window].rank(prior)[0][0]

        def vet(hidden: Tensor) -> bool:
            detections[window] = whisper.read_detection(hidden, self.utterance, request.languages)
            return language() == hypothesis.language

        def generate(temperature: float) -> Job[Generation]:
            drafts = Drafts(whisper, request, self.utterance, state, language())
            should_stop = ends_in_loop if fitted else drafts.is_runaway
            if temperature == _RETRY_TEMPERATURES[-1]:  # no retry is left, so the draft must not stop it
                should_stop = partial(is_runaway, seconds=self.utterance.seconds)
            return (
                yield from whisper.write(
                    state,
                    request,
                    language(),
                    drafter=(yield from drafts.drafter(hypothesis.tokens, 0, self.meter)),
                    should_stop=should_stop if retry else None,
                    temperature=temperature,
                    vet=None if window in detections else vet,
                )
            )

        for temperature in (0.0, *(_RETRY_TEMPERATURES if retry and not fitted else ())):
            if temperature:
                self.meter.lossy.add("loop_retry")
            guess = language()
            generation = yield from generate(temperature)
            if language() != guess:
                generation = yield from generate(temperature)
            reading = self._reading(state, window, language(), generation)
            if not reading.looped:
                break
        return reading

    def _reading(self, state: WhisperState, window: Window, language: str, generation: Generation) -> Reading:
        tokens = generation.output[:-1] if generation.ended else generation.output
        no_speech, starts = self.detections[window].no_speech, self._align(state, generation.features)
        return Reading(
            self.utterance, language, no_speech, tokens, generation.logprobs, generation.ended, starts
        )

    def _align(self, state: WhisperState, features: list[Tensor]) -> np.ndarray:
        positions = audio_positions(len(self.utterance.samples))
        return align(self.whisper.decoder.alignment_weights(state, torch.stack(features), positions))
