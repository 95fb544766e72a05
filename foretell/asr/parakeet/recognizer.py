"""Parakeet as a `Recognizer`. It cannot stream, so a partial encodes the utterance so far again."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from foretell.api.errors import OptionError
from foretell.api.events import Final
from foretell.api.options import TranscribeOptions
from foretell.asr.fusion import Fusion
from foretell.asr.language import split_tag
from foretell.asr.parakeet.hypothesis import Hypothesis, TokenMask
from foretell.asr.parakeet.model import Parakeet, SearchOptions
from foretell.asr.recognizer import RecognitionResult, UtteranceContext, result_from_words
from foretell.asr.segmenter import SegmenterConfig, Utterance
from foretell.decoding.jobs import Job, Meter

_MIN_FAINT_CONFIDENCE, _MIN_BRIEF_CONFIDENCE = 0.9, 0.7  # below these, such an utterance is noise
_PARTIAL_GROWTH = 1.1  # an utterance grows this much between partials, so that their total cost stays linear


@dataclass
class ParakeetRecognizer:
    parakeet: Parakeet
    fusion: Fusion | None = None

    @property
    def languages(self) -> tuple[str, ...]:
        return self.parakeet.languages

    def open(self, options: TranscribeOptions, live: bool) -> "_Session":
        parakeet, search = self.parakeet, self.parakeet.resolve_options(options, self.fusion)
        if options.task == "translate":
            raise OptionError("Parakeet cannot translate")
        if options.draft not in ("auto", "none"):
            raise OptionError(f"Parakeet has no drafts, so draft must be auto or none, not {options.draft!r}")
        if options.prompt.strip() and search.fusion is None:
            raise OptionError(
                "Parakeet reads a prompt only through a language model, with a beam; try hot words instead"
            )
        named = tuple(dict.fromkeys(split_tag(tag)[0] for tag in options.languages))
        if parakeet.languages and (unknown := [code for code in named if code not in parakeet.languages]):
            raise OptionError(f"this model writes {', '.join(parakeet.languages)}, and not {unknown[0]!r}")
        possible = named or parakeet.languages
        config = SegmenterConfig.live(options.endpoint_seconds) if live else SegmenterConfig.file(fitted=True)
        suppress = parakeet.tokenizer.foreign_tokens(named) if named and parakeet.languages else None
        return _Session(parakeet, search, suppress, config, possible[0] if len(possible) == 1 else "und")


@dataclass(frozen=True)
class _Session:
    parakeet: Parakeet
    options: SearchOptions
    suppress: TokenMask | None
    segmenter_config: SegmenterConfig
    default_language: str
    """The label of all of its text, since Parakeet does not report a language."""
    partial_interval: float = 0.48

    def start_utterance(self, finals: Sequence[Final], meter: Meter) -> "_UtteranceDecoder":
        return _UtteranceDecoder(self, meter)


@dataclass
class _UtteranceDecoder:
    session: _Session
    meter: Meter
    settled: list[str] = field(default_factory=list)
    tentative: list[str] = field(default_factory=list)
    partial_seconds: float = 0.0

    def partial(self, utterance: Utterance) -> Job[tuple[str, str] | None]:
        """A word settles when two partials in a row agree on it, and both have a word after it."""
        if utterance.is_faint or utterance.seconds < self.partial_seconds * _PARTIAL_GROWTH:
            return None
        parakeet, self.partial_seconds = self.session.parakeet, utterance.seconds
        encoded = yield from parakeet.encode(utterance.padded().samples)
        hypothesis = yield from parakeet.greedy(encoded, self.meter, self.session.suppress)
        if not (words := words_after(self.settled, parakeet.tokenizer.decode(hypothesis.tokens).split())):
            return None
        pairs = zip(words[:-1], self.tentative[:-1], strict=False)
        agreed = [*(new == old for new, old in pairs), False].index(False)
        self.settled += words[:agreed]
        self.tentative = words[agreed:]
        settled = " ".join(self.settled)
        return settled, " ".join(self.settled + self.tentative)[len(settled) :]

    def final(self, utterance: Utterance, context: UtteranceContext) -> Job[RecognitionResult]:
        session, parakeet, utterance = self.session, self.session.parakeet, utterance.padded()
        encoded = yield from parakeet.encode(utterance.samples)
        # The greedy text alone decides whether this is speech, so no hot word can turn noise into text.
        hypothesis = yield from parakeet.greedy(encoded, self.meter, session.suppress)
        if _is_noise(hypothesis, utterance):
            return RecognitionResult()
        if session.options.beam_size > 1:
            hypothesis = yield from parakeet.search(
                encoded, session.options, context, self.meter, session.suppress
            )
        return result_from_words(parakeet.words(hypothesis, utterance), session.default_language)


def _is_noise(hypothesis: Hypothesis, utterance: Utterance) -> bool:
    faint = utterance.is_faint and hypothesis.confidence < _MIN_FAINT_CONFIDENCE
    return (
        not hypothesis.tokens
        or faint
        or (utterance.is_brief and hypothesis.confidence < _MIN_BRIEF_CONFIDENCE)
    )


def words_after(settled: Sequence[str], words: list[str]) -> list[str]:
    """The words of a new partial that follow the settled ones, which it may have written differently."""
    old, new = (
        [word.lower().strip(".,?!") for word in text] for text in (settled, words[: len(settled) + 3])
    )
    *blocks, _ = SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
    return words[len(settled) + (blocks[-1].b - blocks[-1].a if blocks else 0) :]
