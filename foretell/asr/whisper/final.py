"""An utterance's final text: the fitted window first, and the guard's retries when that looks wrong."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from foretell.asr.segmenter import Utterance
from foretell.asr.whisper.alignment import align
from foretell.asr.whisper.model import Request, Whisper
from foretell.asr.whisper.reading import Reading, ends_in_loop, is_runaway
from foretell.asr.whisper.window import audio_positions, fitted_window, full_window
from foretell.decoding.engine import Job, Meter
from foretell.models.whisper.encoder import Window

_RETRY_TEMPERATURES = (0.3, 0.6, 0.9)
_UNREAD = 1.5  # seconds of speech under one token; less is often a laugh or a long number
_MOST_SPLITS = 2


def recognize(
    whisper: Whisper,
    utterance: Utterance,
    request: Request,
    meter: Meter,
    hypothesis: Sequence[int] = (),
    splits: int = _MOST_SPLITS,
) -> Job[list[Reading]]:
    """One reading as a rule, none for noise, and several if the utterance had to be read in parts."""
    if request.trimmed:
        meter.lossy.add("trimmed_prompt")
    reading = yield from _read_with_guard(whisper, utterance, request, meter, hypothesis)
    if reading.is_noise:
        return []
    # On any window Whisper may skip a sentence, most often after a change of speaker, or run out of
    # positions in a dense script. It does neither on shorter pieces.
    incomplete = not reading.ended or max(reading.spans) > _UNREAD
    if not (incomplete and request.options.retry and splits and utterance.seconds > 2 * _UNREAD):
        return [reading]
    meter.lossy.add("split_retry")
    readings = []
    for half in utterance.halves():
        readings += yield from recognize(whisper, half, request, meter, splits=splits - 1)
    return readings or [reading]


def _read_with_guard(
    whisper: Whisper, utterance: Utterance, request: Request, meter: Meter, hypothesis: Sequence[int]
) -> Job[Reading]:
    read = partial(_read, whisper, utterance, request, meter)
    retry = request.options.retry
    runaway = partial(is_runaway, seconds=utterance.seconds) if retry else None
    window = fitted_window(len(utterance.samples)) if request.options.window == "fit" else full_window()
    if window is not full_window():
        reading = yield from read(window, hypothesis, ends_in_loop if retry else None)
        if not retry or reading.is_noise or not reading.doubtful:
            meter.lossy.add("fitted_window")
            return reading
        meter.lossy.add("window_retry")
        hypothesis = reading.tokens
    return (yield from read(full_window(), hypothesis, runaway, _RETRY_TEMPERATURES if retry else ()))


def _read(
    whisper: Whisper,
    utterance: Utterance,
    request: Request,
    meter: Meter,
    window: Window,
    hypothesis: Sequence[int],
    should_stop: Callable[[list[int]], bool] | None,
    temperatures: Sequence[float] = (),
) -> Job[Reading]:
    """Decode greedily, and then at each temperature for as long as the text loops."""
    state = yield from whisper.hear(utterance.samples, window)
    try:
        chances, no_speech = whisper.identify(state, request.languages, meter)
        language = max(chances, key=chances.__getitem__)
        for temperature in (0.0, *temperatures):
            if temperature:
                meter.lossy.add("loop_retry")
            generation = yield from whisper.write(
                state,
                request,
                language,
                hypothesis=hypothesis,
                should_stop=should_stop,
                temperature=temperature,
            )
            tokens = generation.output[:-1] if generation.ended else generation.output
            features = torch.stack(generation.features)
            attention = whisper.decoder.alignment(state, features, audio_positions(len(utterance.samples)))
            reading = Reading(
                utterance,
                language,
                no_speech,
                tokens,
                generation.logprobs,
                generation.ended,
                align(attention),
            )
            if not reading.looped:
                break
        return reading
    finally:
        whisper.decoder.release(state)
