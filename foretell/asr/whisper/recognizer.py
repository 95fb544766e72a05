"""Whisper as a `Recognizer`: a stream's session, and each utterance's partials and final."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from foretell.api.events import Final, Segment, Word
from foretell.api.options import TranscribeOptions
from foretell.asr.fusion import Candidate, Fusion
from foretell.asr.language import language_prior
from foretell.asr.recognizer import RecognitionResult, UtteranceContext
from foretell.asr.script import ChineseScript
from foretell.asr.segmenter import SegmenterConfig, Utterance
from foretell.asr.whisper.model import DecodingOptions, Whisper
from foretell.asr.whisper.partials import PartialDecoder
from foretell.asr.whisper.result import DecodingResult
from foretell.asr.whisper.timing import timed_words
from foretell.asr.whisper.transcribe import FinalDecoder, NBest
from foretell.decoding.jobs import Job, Meter

_LM_WEIGHT = 0.5


@dataclass
class WhisperRecognizer:
    whisper: Whisper
    fusion: Fusion | None = None

    @property
    def languages(self) -> tuple[str, ...]:
        return tuple(self.whisper.tokenizer.language_tokens)

    def open(self, options: TranscribeOptions, live: bool) -> "_Session":
        fusion = self.fusion if options.fusion_seconds and options.beam != 1 else None
        resolved = self.whisper.resolve_options(options, has_fusion=fusion is not None)
        config = SegmenterConfig.file(fitted=options.window == "fit")
        if live:
            config = SegmenterConfig.live(options.endpoint_seconds)
        return _Session(
            self.whisper, fusion, resolved, ChineseScript.of(options), config, resolved.languages[0]
        )


@dataclass(frozen=True)
class _Session:
    whisper: Whisper
    fusion: Fusion | None
    options: DecodingOptions
    script: ChineseScript
    segmenter_config: SegmenterConfig
    default_language: str
    partial_interval: float = 0.28

    def start_utterance(self, finals: Sequence[Final], meter: Meter) -> "_UtteranceDecoder":
        known = finals and finals[-1].language in self.options.languages
        guess = finals[-1].language if known else self.default_language
        return _UtteranceDecoder(
            self, finals, meter, PartialDecoder(self.whisper, self.options, meter, guess)
        )


@dataclass
class _UtteranceDecoder:
    session: _Session
    finals: Sequence[Final]
    meter: Meter
    partials: PartialDecoder
    settled_text: str = ""

    def partial(self, utterance: Utterance) -> Job[tuple[str, str] | None]:
        session, decode = self.session, self.session.whisper.tokenizer.decode
        if (new := (yield from self.partials.decode(utterance, language_prior(self.finals)))) is None:
            return None
        (text,) = session.script.convert([decode(new.tokens).strip()], new.language)
        self.settled_text += text[len(self.settled_text) : len(decode(new.tokens[: new.settled]).strip())]
        return self.settled_text, text[len(self.settled_text) :]

    def final(self, utterance: Utterance, context: UtteranceContext) -> Job[RecognitionResult]:
        whisper, options, script = self.session.whisper, self.session.options, self.session.script
        decoder = FinalDecoder(whisper, options, self.meter, context)
        parts = yield from decoder.transcribe(utterance, self.partials.hypothesis)
        words, segments, logprobs = list[Word](), list[Segment](), list[float]()
        for result in (yield from self._rescore(parts, context)):
            spans = whisper.tokenizer.split_words(result.tokens, options.is_spaced(result.language))
            texts = script.convert([span.text for span in spans], result.language)
            for span, text in zip(spans, texts, strict=True):
                span.text = text
            new_words, new_segments = timed_words(result, spans)
            words += new_words
            segments += new_segments
            logprobs += result.logprobs
        if not segments:
            return RecognitionResult()
        no_speech_prob = min(nbest[0].no_speech_prob for nbest in parts)
        confidence = math.exp(sum(logprobs) / len(logprobs))
        return RecognitionResult(words, segments, confidence, no_speech_prob, parts[0][0].language_probs)

    def _rescore(self, parts: list[NBest], context: UtteranceContext) -> Job[list[DecodingResult]]:
        """The best result for each part, by the language model if one is loaded."""
        fusion, decode = self.session.fusion, self.session.whisper.tokenizer.decode
        if fusion is None:
            return [nbest[0] for nbest in parts]
        earlier, results = (yield from context.wait_for_text()), []
        for nbest in parts:
            candidates = [Candidate(decode(result.tokens).strip(), result.score) for result in nbest]
            best = fusion.choose(candidates, earlier, self.session.options.request, _LM_WEIGHT, self.meter)
            results.append(nbest[best])
            earlier = f"{earlier} {candidates[best].text}".strip()
        return results
