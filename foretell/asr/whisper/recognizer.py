"""Whisper as a speech stream sees it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from foretell.api.events import Final
from foretell.api.options import TranscribeOptions
from foretell.asr.context import Context
from foretell.asr.fusion import Balance, Candidate, Fusion
from foretell.asr.language import language_prior
from foretell.asr.recognizer import Recognized
from foretell.asr.script import ChineseScript
from foretell.asr.segmenter import Policy, Utterance
from foretell.asr.whisper.final import FinalDecoder, Ranking
from foretell.asr.whisper.model import Request, Whisper
from foretell.asr.whisper.partial import Hypothesis, is_spaced, revise
from foretell.asr.whisper.reading import Reading
from foretell.asr.whisper.words import describe
from foretell.decoding.engine import Job, Meter

BALANCE = Balance(weight=0.5, word_bonus=0.0)


@dataclass
class _Listener:
    session: "_Session"
    finals: Sequence[Final]
    meter: Meter
    hypothesis: Hypothesis
    settled: str = ""

    def revise(self, utterance: Utterance) -> Job[tuple[str, str]]:
        """Partials are decoded with no prompt, since nothing would check what it does to them."""
        session, prior = self.session, language_prior(self.finals)
        self.hypothesis = hypothesis = yield from revise(
            session.whisper, utterance, session.request.without_prompt(), self.meter, self.hypothesis, prior
        )
        decode = session.whisper.vocabulary.decode
        (text,) = session.script.convert([decode(hypothesis.tokens).strip()], hypothesis.language)
        self.settled += text[len(self.settled) : len(decode(hypothesis.tokens[: hypothesis.settled]).strip())]
        return self.settled, text[len(self.settled) :]

    def finish(self, utterance: Utterance, context: Context) -> Job[Recognized]:
        whisper, request, script = self.session.whisper, self.session.request, self.session.script
        decoder = FinalDecoder(whisper, request, self.meter, context)
        rankings = yield from decoder.recognize(utterance, self.hypothesis)
        readings = yield from self._choose(rankings, context)
        described = [
            describe(r, whisper.vocabulary, is_spaced(r.language, request), script) for r in readings
        ]
        if not (segments := [segment for _, some in described for segment in some]):
            return Recognized()
        logprobs = [logprob for reading in readings for logprob in reading.logprobs]
        words = [word for some, _ in described for word in some]
        return Recognized(words, segments, math.exp(sum(logprobs) / len(logprobs)))

    def _choose(self, rankings: list[Ranking], context: Context) -> Job[list[Reading]]:
        fusion, decode = self.session.fusion, self.session.whisper.vocabulary.decode
        if fusion is None:
            return [ranking[0] for ranking in rankings]
        earlier, readings = (yield from context.wait_for_text()), []
        for ranking in rankings:
            texts = [Candidate(decode(reading.tokens).strip(), reading.score) for reading in ranking]
            best = fusion.choose(texts, earlier, self.session.request.options, BALANCE, self.meter)
            readings.append(ranking[best])
            earlier = f"{earlier} {texts[best].text}".strip()
        return readings


@dataclass(frozen=True)
class _Session:
    whisper: Whisper
    fusion: Fusion | None
    request: Request
    policy: Policy
    script: ChineseScript
    language: str
    pace: float = 0.28

    def listen(self, finals: Sequence[Final], meter: Meter) -> _Listener:
        known = finals and finals[-1].language in self.request.languages
        return _Listener(self, finals, meter, Hypothesis(finals[-1].language if known else self.language))


@dataclass(frozen=True)
class WhisperRecognizer:
    whisper: Whisper
    fusion: Fusion | None

    def open(self, options: TranscribeOptions, live: bool) -> _Session:
        fusion = self.fusion if options.fusion_seconds and options.beam != 1 else None
        request = self.whisper.prepare(options, fused=fusion is not None)
        policy = Policy.live(options.endpoint_seconds) if live else Policy.file(options.window == "fit")
        return _Session(
            self.whisper, fusion, request, policy, ChineseScript.of(options), request.languages[0]
        )
