"""A CTC model as a `Recognizer`. Partials are encoded block by block, and a final as a whole utterance."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from foretell.api.errors import OptionError
from foretell.api.events import Final
from foretell.api.options import SAMPLE_RATE, TranscribeOptions
from foretell.asr.ctc.label_context import BlockCorrector, LabelContextModel
from foretell.asr.ctc.search import collapse, prefix_beam_search
from foretell.asr.ctc.streaming import BLOCKS, BlockStream, WindowEncoder, default_prefix_kv
from foretell.asr.ctc.timing import timed_words
from foretell.asr.ctc.tokenizer import CtcTokenizer, to_sentence_case
from foretell.asr.fusion import Candidate, Fusion
from foretell.asr.hot_words import ContextGraph, phrase_bonus
from foretell.asr.language import split_tag
from foretell.asr.recognizer import RecognitionResult, UtteranceContext
from foretell.asr.segmenter import SegmenterConfig, Utterance
from foretell.decoding.encoding import encode
from foretell.decoding.jobs import Job, Meter
from foretell.kernels import Backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.wav2vec2 import BlockEncoder, Wav2Vec2
from foretell.models.weights import Weights

DEFAULT_BEAM = 16  # when hot words or a language model need a search

_LM_WEIGHT = 0.35
_LETTER_BONUS = 2.0  # nats for each letter of a hot word
_END_PADDING = SAMPLE_RATE // 10  # zeros after audio that stops in speech, or the last letters are lost
_MIN_FAINT_CONFIDENCE, _MIN_BRIEF_CONFIDENCE = 0.9, 0.7  # below these, such an utterance is noise


class CtcRecognizer:
    languages: tuple[str, ...] = ()

    def __init__(self, checkpoint: Checkpoint, backend: Backend, head: Weights | None) -> None:
        self.model = Wav2Vec2(checkpoint, backend)
        self.tokenizer = CtcTokenizer(checkpoint, self.model.vocab_size)
        self.label_context = head and LabelContextModel.load(head, self.model, self.tokenizer)
        self._prefix_kv = (
            self.label_context.prefix_kv if self.label_context else default_prefix_kv(self.model)
        )
        self._windows = WindowEncoder(self.model)
        self.fusion: Fusion | None = None

    def open(self, options: TranscribeOptions, live: bool) -> "_Session":
        fusion = self.fusion if options.fusion_seconds and options.beam != 1 else None
        if options.task == "translate":
            raise OptionError("a CTC model cannot translate")
        if len(options.languages) > 1:
            raise OptionError("a CTC model cannot detect the language: name one, to label its text with")
        if options.draft not in ("auto", "none"):
            raise OptionError(
                f"a CTC model has no drafts, so draft must be auto or none, not {options.draft!r}"
            )
        if options.prompt.strip() and fusion is None:
            raise OptionError(
                "a CTC model reads a prompt only through a language model, with a beam; try hot words instead"
            )
        hot_words = self._context_graph(options)
        beam_size = options.beam or (DEFAULT_BEAM if hot_words or fusion else 1)
        if beam_size == 1 and hot_words:
            raise OptionError("hot words need a beam of 2 or more")
        config = SegmenterConfig.live(options.endpoint_seconds) if live else SegmenterConfig.file(fitted=True)
        language = split_tag(options.languages[0])[0] if options.languages else "und"
        return _Session(self, options, beam_size, hot_words, fusion, config, language)

    def encode(self, samples: np.ndarray) -> Job[Tensor]:
        """The logits of a whole utterance."""
        return encode(self.model, samples, self.model.config.num_frames(len(samples)))

    def block_stream(self, label_context: bool) -> BlockStream:
        trained = self.label_context if label_context else None
        return BlockStream(
            self.block_encoder(), self._windows, BlockCorrector(trained.head) if trained else None
        )

    def block_encoder(self) -> BlockEncoder:
        if trained := self.label_context:
            return BlockEncoder(self.model, trained.blocks, self._prefix_kv, trained.adapters)
        return BlockEncoder(self.model, BLOCKS, self._prefix_kv)

    def _context_graph(self, options: TranscribeOptions) -> ContextGraph:
        """A hot word matches between spaces, or before an apostrophe, and so never inside a longer word."""
        tokenizer, phrases = self.tokenizer, []
        endings = [ending for ending in ([tokenizer.space], tokenizer.encode("'")) if ending]
        for word in (word for word in options.hot_words if word.weight):
            if not (labels := tokenizer.encode(word.text)):
                raise OptionError(f"the hot word {word.text!r} has nothing that this model can spell")
            bonus = phrase_bonus(word, _LETTER_BONUS)
            phrases += [([tokenizer.space, *labels, *ending], bonus) for ending in endings]
        return ContextGraph(phrases)


@dataclass(frozen=True)
class _Session:
    recognizer: CtcRecognizer
    options: TranscribeOptions
    beam_size: int
    hot_words: ContextGraph
    fusion: Fusion | None
    segmenter_config: SegmenterConfig
    default_language: str
    partial_interval: float = 0.06  # a partial costs nothing until a block is full

    def start_utterance(self, finals: Sequence[Final], meter: Meter) -> "_UtteranceDecoder":
        return _UtteranceDecoder(self, meter)


class _UtteranceDecoder:
    def __init__(self, session: _Session, meter: Meter) -> None:
        self._session, self._meter = session, meter
        self._model, self._tokenizer = session.recognizer.model, session.recognizer.tokenizer

    @cached_property
    def _stream(self) -> BlockStream:
        return self._session.recognizer.block_stream(self._session.options.label_context)

    def partial(self, utterance: Utterance) -> Job[tuple[str, str] | None]:
        """Partials are greedy. A word settles when a block has written the space after it."""
        stream, frames_before = self._stream, len(self._stream.path)
        yield from stream.encode(utterance.samples)
        if len(stream.path) == frames_before or utterance.is_faint:
            return None
        settled = " ".join(self._text(stream.path).rpartition(" ")[0].split())
        return settled, " ".join(self._text(stream.path + stream.lookahead_path).split())[len(settled) :]

    def final(self, utterance: Utterance, context: UtteranceContext) -> Job[RecognitionResult]:
        """It shares nothing with the partials: the model makes fewer errors with the whole in view."""
        session, meter, tokenizer, config = self._session, self._meter, self._tokenizer, self._model.config
        samples = np.pad(utterance.samples, (0, _END_PADDING if utterance.voiced[-2:].any() else 0))
        logprobs = (yield from session.recognizer.encode(samples)).log_softmax(1).cpu().numpy()
        meter.passes += 1
        logprobs[:, tokenizer.special] = -1e3

        def timed(labels: list[int]) -> RecognitionResult:
            start, hop, end = (x / SAMPLE_RATE for x in (utterance.start, config.hop_length, utterance.end))
            return timed_words(logprobs, labels, tokenizer, start, hop, session.default_language, end)

        # The greedy text alone decides whether this is speech, so no hot word can turn noise into text.
        labels = collapse(logprobs.argmax(1).tolist(), tokenizer.blank, tokenizer.blank)
        result = timed(labels)
        faint = utterance.is_faint and result.confidence < _MIN_FAINT_CONFIDENCE
        if not result.words or faint or (utterance.is_brief and result.confidence < _MIN_BRIEF_CONFIDENCE):
            return RecognitionResult()
        if session.beam_size > 1:
            labels = yield from self._search(logprobs, context)
            result = timed(labels)
        meter.tokens += len(labels)
        return result

    def _search(self, logprobs: np.ndarray, context: UtteranceContext) -> Job[list[int]]:
        session, tokenizer = self._session, self._tokenizer
        if session.hot_words:
            self._meter.lossy.add("hot_words")
        nbest = yield from prefix_beam_search(
            logprobs, session.beam_size, tokenizer.blank, tokenizer.space, session.hot_words
        )
        if session.fusion is None:
            return nbest[0].labels
        earlier = to_sentence_case((yield from context.wait_for_text()))
        candidates = [Candidate(to_sentence_case(tokenizer.decode(labels)), score) for labels, score in nbest]
        return nbest[
            session.fusion.choose(candidates, earlier, session.options, _LM_WEIGHT, self._meter)
        ].labels

    def _text(self, path: list[int]) -> str:
        return self._tokenizer.decode(collapse(path, self._tokenizer.blank, self._tokenizer.blank))
