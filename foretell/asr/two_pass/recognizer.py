"""Whisper and Parakeet as one `Recognizer`.

The first pass is Whisper's own final, with no prompt or search. It decides whether there is speech and in
which language, and it is the text that Parakeet's is checked against. Once a stream's language is known,
Parakeet goes first, and Whisper runs only if there is something in that text to doubt.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from foretell.api.errors import OptionError
from foretell.api.events import Final, Word
from foretell.api.modalities import public_name
from foretell.api.options import MAX_HOT_WORDS, HotWord, TranscribeOptions
from foretell.asr.fusion import Fusion
from foretell.asr.parakeet.model import Parakeet, SearchOptions
from foretell.asr.recognizer import (
    RecognitionResult,
    RecognitionSession,
    UtteranceContext,
    UtteranceDecoder,
    result_from_words,
)
from foretell.asr.segmenter import SegmenterConfig, Utterance
from foretell.asr.turns import breaks_off
from foretell.asr.two_pass.fillers import find_fillers, without_fillers
from foretell.asr.two_pass.lexicon import Lexicon
from foretell.asr.two_pass.merge import Comparison, Merged, is_beyond_doubt
from foretell.asr.two_pass.prompt import prompt_names
from foretell.asr.whisper.model import Whisper
from foretell.asr.whisper.recognizer import WhisperRecognizer
from foretell.decoding.jobs import Job, Meter

_LIVE_TRAILING_PADDING = 0.2  # seconds; the rest of the endpoint's wait hides the final's work
_MAX_WHISPER_SHARE = 0.4  # if more of a final's words would be Whisper's, Parakeet tries all of it again
_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 1.0, 10.0  # of the pieces that it tries again
_RETRY_PADDING = 6  # frames of silence, unlike the first try's
_FIRST_PASS_FEATURES = {"fitted_window", "window_retry", "loop_retry", "split_retry"}  # in `stats.lossy`

# A language is plausible if Whisper's detection gives it these odds against the chosen one. Parakeet's text
# is in it if the lexicon gives these base-10 log-odds.
_MIN_DETECTION_ODDS, _MIN_TEXT_LOG_ODDS = 0.03, 2.0


@dataclass
class TwoPassRecognizer:
    whisper: Whisper
    whisper_name: str
    parakeet: Parakeet
    fusion: Fusion | None = None
    lexicon: Lexicon = field(init=False)

    def __post_init__(self) -> None:
        self.lexicon = Lexicon(self.parakeet.languages)

    @property
    def languages(self) -> tuple[str, ...]:
        return tuple(self.whisper.tokenizer.language_tokens)

    def open(self, options: TranscribeOptions, live: bool) -> RecognitionSession:
        whisper = WhisperRecognizer(self.whisper, self.fusion)
        allowed = self.whisper.tokenizer.resolve_languages(options.languages)
        languages = [language for language in allowed if language in self.parakeet.languages]
        if options.task == "translate" or not languages:
            return whisper.open(options, live)

        # Each model gets the hot words that it can spell. One that neither can is refused.
        ours = _spellable(options.hot_words, self.parakeet.tokenizer.encode_variants)
        theirs = _spellable(options.hot_words, self._whisper_variants)
        theirs += tuple(word for word in options.hot_words if word not in ours and word not in theirs)
        request = replace(options, hot_words=ours)
        self.parakeet.resolve_options(request)
        alone = whisper.open(replace(options, hot_words=theirs), live)
        is_plain = not (options.prompt.strip() or theirs or self.fusion or (options.beam or 1) > 1)
        first_pass = alone if is_plain else whisper.open(_plain(options), live)
        config = first_pass.segmenter_config
        if live:
            config = replace(config, trailing_padding=_LIVE_TRAILING_PADDING)
        return _Session(self, request, languages, first_pass, alone, config)

    def _whisper_variants(self, text: str) -> list[list[int]]:
        return self.whisper.tokenizer.encode_variants(text, self.whisper.config.suppress_tokens)


def _plain(options: TranscribeOptions) -> TranscribeOptions:
    return replace(options, prompt="", hot_words=(), beam=1)


def _spellable(words: Sequence[HotWord], encode: Callable[[str], object]) -> tuple[HotWord, ...]:
    kept = []
    for word in words:
        with contextlib.suppress(OptionError):
            encode(word.text)
            kept.append(word)
    return tuple(kept)


@dataclass(frozen=True)
class _Session:
    recognizer: TwoPassRecognizer
    request: TranscribeOptions
    """With the hot words that Parakeet can spell."""
    languages: Sequence[str]
    """Those of the request that Parakeet writes."""
    first_pass: RecognitionSession
    whisper_alone: RecognitionSession
    """With the prompt and the search, for the finals that Whisper writes."""
    segmenter_config: SegmenterConfig
    _searches: dict[str, SearchOptions] = field(default_factory=dict)

    @property
    def default_language(self) -> str:
        return self.first_pass.default_language

    @property
    def partial_interval(self) -> float:
        return self.first_pass.partial_interval

    def start_utterance(self, finals: Sequence[Final], meter: Meter) -> "_UtteranceDecoder":
        return _UtteranceDecoder(self, self.first_pass.start_utterance(finals, meter), finals, meter)

    def known_language(self, finals: Sequence[Final]) -> str | None:
        """The language in which Parakeet's text may stand unchecked: the one named, or the last final's."""
        if self.request.always_check or self.request.semantic_endpoint:  # the endpoint reads both texts
            return None
        if len(self.request.languages) == 1:
            return self.languages[0]
        return finals[-1].language if finals and finals[-1].language in self.languages else None

    def search_options(self, language: str) -> SearchOptions:
        """Which of the prompt's words are names depends on the language."""
        if language not in self._searches:
            recognizer, request = self.recognizer, self.request
            given = {word.text for word in request.hot_words}
            names = prompt_names(request.prompt, language, recognizer.lexicon) if request.beam != 1 else []
            names = [name for name in names if name.text not in given]
            spellable = _spellable(names, recognizer.parakeet.tokenizer.encode_variants)
            hot_words = (request.hot_words + spellable)[:MAX_HOT_WORDS]
            self._searches[language] = recognizer.parakeet.resolve_options(
                replace(request, hot_words=hot_words), recognizer.fusion
            )
        return self._searches[language]


@dataclass(frozen=True)
class _UtteranceDecoder:
    session: _Session
    first_pass: UtteranceDecoder
    finals: Sequence[Final]
    meter: Meter

    def partial(self, utterance: Utterance) -> Job[tuple[str, str] | None]:
        return self.first_pass.partial(utterance)

    def final(self, utterance: Utterance, context: UtteranceContext) -> Job[RecognitionResult]:
        session, recognizer, first = self.session, self.session.recognizer, None
        transcripts: dict[tuple[HotWord, ...], list[Word]] = {}

        def parakeet_words(language: str) -> Job[list[Word]]:
            search = session.search_options(language)
            if (key := search.request.hot_words) not in transcripts:
                transcripts[key] = yield from self._transcribe([utterance.padded()], search, context)
            return transcripts[key]

        # In a file the earlier finals may not be done. Those that are decide only which model starts.
        if likely := session.known_language(context.finals):
            yield from parakeet_words(likely)
        else:
            first = yield from self.first_pass.final(utterance, context)
        if language := session.known_language((yield from context.wait_for_finals())):
            words = yield from parakeet_words(language)
            if is_beyond_doubt(words, utterance, language, recognizer.lexicon):
                self.meter.lossy -= _FIRST_PASS_FEATURES
                self.meter.lossy.add("skipped_check")
                hot_words = session.search_options(language).request.hot_words
                words = without_fillers(words, find_fillers(words, language, hot_words))
                return replace(result_from_words(words, language), model=recognizer.parakeet.name)

        first = first or (yield from self.first_pass.final(utterance, context))
        if not first.segments:
            return first
        if all(segment.language in session.languages for segment in first.segments):
            words = yield from parakeet_words(first.segments[0].language)
            return (yield from self._check(first, words, utterance, context))
        if session.whisper_alone is session.first_pass:
            return first
        decoder = session.whisper_alone.start_utterance(self.finals, self.meter)
        return (yield from decoder.final(utterance, context))

    def _check(
        self, first: RecognitionResult, words: list[Word], utterance: Utterance, context: UtteranceContext
    ) -> Job[RecognitionResult]:
        """Parakeet's words, mended where Whisper's show a fault."""
        recognizer, search = self.session.recognizer, self.session.search_options(first.segments[0].language)
        language = yield from self._check_language(first, words, context)

        broke_off = bool(words) and breaks_off(words[-1], first.segments[-1].text, language)

        def merge(words: list[Word]) -> Merged:
            comparison = Comparison(first.words, sorted(words, key=lambda word: word.start), utterance)
            return comparison.merge(language, recognizer.lexicon, search.request.hot_words)

        # Parakeet's faults come and go with the audio's length and edges, so a second try often mends them.
        merged = merge(words)
        if merged.from_whisper and search.request.retry:
            missed = Comparison(first.words, words, utterance).missed()
            pieces = [piece for piece in missed if piece.speech_seconds >= _MIN_RETRY_SECONDS]
            if merged.from_whisper > _MAX_WHISPER_SHARE * len(merged.words):
                words, pieces = [], _split(utterance)
            if pieces:
                self.meter.lossy.add("split_retry")
                padded = [piece.padded(_RETRY_PADDING) for piece in pieces]
                retried = merge(words + (yield from self._transcribe(padded, search, context)))
                merged = min(merged, retried, key=lambda candidate: candidate.from_whisper)

        writers = [recognizer.parakeet.name] if len(merged.words) > merged.from_whisper else []
        writers += [recognizer.whisper_name] if merged.from_whisper else []
        result = replace(result_from_words(merged.words, language), broke_off=broke_off)
        return replace(result, no_speech_prob=first.no_speech_prob, model="+".join(map(public_name, writers)))

    def _transcribe(
        self, pieces: Sequence[Utterance], search: SearchOptions, context: UtteranceContext
    ) -> Job[list[Word]]:
        parakeet, words = self.session.recognizer.parakeet, list[Word]()
        for piece in pieces:
            encoded = yield from parakeet.encode(piece.samples)
            words += parakeet.words((yield from parakeet.search(encoded, search, context, self.meter)), piece)
        return words

    def _check_language(
        self, first: RecognitionResult, words: Sequence[Word], context: UtteranceContext
    ) -> Job[str]:
        """Whisper's choice, unless it is new to the stream and Parakeet wrote another plausible language."""
        language, probs = first.segments[0].language, first.language_probs
        least = _MIN_DETECTION_ODDS * probs[language]
        rivals = self.session.recognizer.lexicon.rivals(words, language)
        odds, best = max(
            ((x, code) for code, x in rivals.items() if probs.get(code, -1) >= least), default=(0, "")
        )
        if odds < _MIN_TEXT_LOG_ODDS:
            return language
        finals = yield from context.wait_for_finals()
        return language if finals and finals[-1].language == language else best


def _split(utterance: Utterance) -> list[Utterance]:
    if utterance.seconds <= _MAX_RETRY_SECONDS:
        return [utterance]
    return [piece for half in utterance.halves() for piece in _split(half)]
