"""Whisper as a speech stream sees it."""

import math
from dataclasses import dataclass

from foretell.api.options import TranscribeOptions
from foretell.asr.fusion import Balance, Candidate, Fusion, earlier_text
from foretell.asr.recognizer import Earlier, Recognized
from foretell.asr.segmenter import Policy, Utterance
from foretell.asr.whisper.final import Ranking, recognize
from foretell.asr.whisper.model import Request, Whisper
from foretell.asr.whisper.partial import Hypothesis, is_spaced, revise
from foretell.asr.whisper.reading import Reading
from foretell.asr.whisper.words import describe
from foretell.decoding.engine import Job, Meter

BALANCE = Balance(weight=0.5, word_bonus=0.0)


@dataclass
class _Listener:
    whisper: Whisper
    fusion: Fusion | None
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
        rankings = yield from recognize(whisper, utterance, request, self.meter, self.hypothesis)
        readings = yield from self._choose(rankings, earlier)
        described = [describe(r, whisper.vocabulary, is_spaced(r.language, request)) for r in readings]
        if not (segments := [segment for _, some in described for segment in some]):
            return Recognized()
        logprobs = [logprob for reading in readings for logprob in reading.logprobs]
        words = [word for some, _ in described for word in some]
        return Recognized(words, segments, math.exp(sum(logprobs) / len(logprobs)))

    def _choose(self, rankings: list[Ranking], earlier: Earlier) -> Job[list[Reading]]:
        if self.fusion is None:
            return [ranking[0] for ranking in rankings]
        context, readings = (yield from earlier_text(earlier)), []
        for ranking in rankings:
            texts = [Candidate(self.whisper.vocabulary.decode(r.tokens).strip(), r.score) for r in ranking]
            best = self.fusion.choose(texts, context, self.request.options, BALANCE, self.meter)
            readings.append(ranking[best])
            context = f"{context} {texts[best].text}".strip()
        return readings


@dataclass(frozen=True)
class _Session:
    whisper: Whisper
    fusion: Fusion | None
    request: Request
    policy: Policy
    language: str
    pace: float = 0.28

    def listen(self, language: str, meter: Meter) -> _Listener:
        return _Listener(self.whisper, self.fusion, self.request, meter, Hypothesis(language))


@dataclass(frozen=True)
class WhisperRecognizer:
    whisper: Whisper
    fusion: Fusion | None

    def open(self, options: TranscribeOptions, live: bool) -> _Session:
        fusion = self.fusion if options.fusion_seconds and options.beam != 1 else None
        request = self.whisper.prepare(options, fused=fusion is not None)
        policy = Policy.live(options.endpoint_seconds) if live else Policy.file(options.window == "fit")
        return _Session(self.whisper, fusion, request, policy, request.languages[0])
