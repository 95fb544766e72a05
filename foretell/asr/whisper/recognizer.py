"""Whisper as a speech stream sees it."""

import math
from dataclasses import dataclass

from foretell.api.options import TranscribeOptions
from foretell.asr.recognizer import Earlier, Recognized
from foretell.asr.segmenter import Policy, Utterance
from foretell.asr.whisper.final import recognize
from foretell.asr.whisper.model import Request, Whisper
from foretell.asr.whisper.partial import Hypothesis, is_spaced, revise
from foretell.asr.whisper.words import describe
from foretell.decoding.engine import Job, Meter


@dataclass
class _Listener:
    whisper: Whisper
    request: Request
    meter: Meter
    hypothesis: Hypothesis

    def revise(self, utterance: Utterance) -> Job[tuple[str, str]]:
        self.hypothesis = hypothesis = yield from revise(
            self.whisper, utterance, self.request, self.meter, self.hypothesis
        )
        decode = self.whisper.vocabulary.decode
        settled = decode(hypothesis.tokens[: hypothesis.settled]).strip()
        return settled, decode(hypothesis.tokens).strip()[len(settled) :]

    def finish(self, utterance: Utterance, earlier: Earlier) -> Job[Recognized]:
        whisper, request = self.whisper, self.request
        readings = yield from recognize(whisper, utterance, request, self.meter, self.hypothesis.tokens)
        described = [describe(r, whisper.vocabulary, is_spaced(r.language, request)) for r in readings]
        if not (segments := [segment for _, some in described for segment in some]):
            return Recognized()
        logprobs = [logprob for reading in readings for logprob in reading.logprobs]
        words = [word for some, _ in described for word in some]
        return Recognized(words, segments, math.exp(sum(logprobs) / len(logprobs)))


@dataclass(frozen=True)
class _Session:
    whisper: Whisper
    request: Request
    policy: Policy
    language: str

    def listen(self, language: str, meter: Meter) -> _Listener:
        return _Listener(self.whisper, self.request, meter, Hypothesis(language))


@dataclass(frozen=True)
class WhisperRecognizer:
    whisper: Whisper

    def open(self, options: TranscribeOptions, live: bool) -> _Session:
        request = self.whisper.prepare(options)
        policy = Policy.live(options.endpoint_seconds) if live else Policy.file(options.window == "fit")
        return _Session(self.whisper, request, policy, request.languages[0])
