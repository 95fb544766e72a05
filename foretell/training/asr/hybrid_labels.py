"""Whisper's own reading of each recording, cached as the fast decoder's training data."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from foretell.api.events import UNSPACED_LANGUAGES
from foretell.api.options import SAMPLE_RATE, TranscribeOptions
from foretell.asr.recordings import read_utterances
from foretell.asr.segmenter import Policy, Utterance
from foretell.asr.whisper.alignment import align
from foretell.asr.whisper.model import Whisper
from foretell.asr.whisper.reading import Reading, ends_in_loop
from foretell.asr.whisper.window import POSITION_SAMPLES, audio_positions, fitted_window
from foretell.decoding.draft import Draft, Verdict
from foretell.decoding.engine import Engine, Job, Meter
from foretell.training.cache import Example, FeatureCache, pack

logger = logging.getLogger(__name__)

_IN_FLIGHT = 8
_REPORT_SECONDS = 30.0


@dataclass
class _Recorder:
    """A drafter that only watches."""

    hidden: list[Tensor] = field(default_factory=list)

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        return Draft()

    def observe(self, verdict: Verdict) -> None:
        self.hidden.append(verdict.hidden[0])


def label(engine: Engine, whisper: Whisper, sources: Sequence[Path], cache: FeatureCache) -> list[Example]:
    """One example for each utterance that Whisper read soundly, in a script with spaces."""
    paths = {cache.path(source): source for source in sources}
    missing = [path for path in paths if not path.exists()]
    running: deque[tuple[Path, list[Future[Example | None]]]] = deque()
    recent, reported = deque[Future[Example | None]](), time.monotonic()
    for done, path in enumerate(missing, 1):
        running.append((path, []))
        for utterance in read_utterances(paths[path], Policy.file(fitted=True)):
            recent.append(engine.submit(_label(whisper, utterance)))
            running[-1][1].append(recent[-1])
            if len(recent) > _IN_FLIGHT:
                recent.popleft().result()
        while len(running) > (_IN_FLIGHT if done < len(missing) else 0):
            finished, futures = running.popleft()
            cache.write_all(finished, filter(None, (future.result() for future in futures)))
        if time.monotonic() - reported > _REPORT_SECONDS:
            logger.info("Read %d of %d new recordings", done, len(missing))
            reported = time.monotonic()
    return [example for path in paths for example in cache.read_all(path)]


def _label(whisper: Whisper, utterance: Utterance) -> Job[Example | None]:
    request, recorder = whisper.prepare(TranscribeOptions()), _Recorder()
    positions = audio_positions(len(utterance.samples))
    state = yield from whisper.hear(utterance.samples, fitted_window(len(utterance.samples)))
    try:
        detection = whisper.detect_language(state, utterance, request.languages, Meter())
        language, no_speech = detection.language, detection.no_speech
        generation = yield from whisper.write(
            state, request, language, drafter=recorder, should_stop=ends_in_loop
        )
        attention = whisper.decoder.alignment_weights(state, torch.stack(generation.features), positions)
    finally:
        whisper.decoder.release(state)
    tokens, starts = generation.output, align(attention)
    reading = Reading(
        utterance, language, no_speech, tokens[:-1], generation.logprobs, generation.ended, starts
    )
    if reading.doubtful or reading.is_noise or language in UNSPACED_LANGUAGES:
        return None
    width = [state.encoder_output.shape[1]]
    audio, audio_scale = pack(layer_norm(state.encoder_output[:positions].float(), width))
    hidden, hidden_scale = pack(layer_norm(torch.stack(recorder.hidden).float(), width))
    return {
        "audio": audio,
        "audio_scale": audio_scale,
        "hidden": hidden,
        "hidden_scale": hidden_scale,
        "tokens": torch.tensor(tokens),
        "starts": torch.from_numpy(starts * SAMPLE_RATE / POSITION_SAMPLES).round().long(),
        "language": torch.tensor(whisper.vocabulary.languages[language]),
    }
