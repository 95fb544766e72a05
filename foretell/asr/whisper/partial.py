"""The running text of an utterance that is still being spoken."""

from dataclasses import dataclass, field

from foretell.api.events import UNSPACED_LANGUAGES
from foretell.asr.language import Prior
from foretell.asr.segmenter import Utterance
from foretell.asr.whisper.drafts import Drafts
from foretell.asr.whisper.model import Request, Whisper
from foretell.asr.whisper.reading import NO_SPEECH, ends_in_loop
from foretell.asr.whisper.window import first_window
from foretell.asr.whisper.words import split_words
from foretell.decoding.engine import Job, Meter

_LIKELY = 0.7  # the confidence of a detection at which a language that is new to the stream is shown
_LANGUAGE_SECONDS = 1.5  # before this much audio a detection is too weak to settle words by


def is_spaced(language: str, request: Request) -> bool:
    """Whether text for speech in this language is written with spaces."""
    return request.options.task == "translate" or language not in UNSPACED_LANGUAGES


@dataclass(frozen=True)
class Hypothesis:
    language: str
    """At first a guess: the language of the stream's last utterance."""
    tokens: list[int] = field(default_factory=list)
    settled: int = 0
    """Leading tokens that later partials keep."""


def revise(
    whisper: Whisper, utterance: Utterance, request: Request, meter: Meter, last: Hypothesis, prior: Prior
) -> Job[Hypothesis]:
    """Decode what follows the settled words. Words settle when two readings in a row agree on them."""
    window = first_window(len(utterance.samples), request.options.window)
    if last.settled + 16 > whisper.config.max_target_positions:
        return last  # the decoder is out of positions; the final reads on from where it stops
    state = yield from whisper.hear(utterance.samples, window)
    try:
        language, may_settle = last.language, True
        if not last.settled:
            detection = whisper.detect_language(state, utterance, request.languages, meter)
            if detection.no_speech > NO_SPEECH or (utterance.faint and utterance.seconds < _LANGUAGE_SECONDS):
                return Hypothesis(language)
            language, overdue = detection.rank(prior)[0][0], utterance.seconds > 2 * _LANGUAGE_SECONDS
            if not (detection.is_clear or detection.confidence > _LIKELY or language in prior or overdue):
                return last  # text in the wrong language is worse than none
            may_settle = (
                len(request.languages) == 1
                or overdue
                or (language == detection.language and utterance.seconds > _LANGUAGE_SECONDS)
            )
        prefix = last.tokens[: last.settled]
        drafts = Drafts(whisper, request, utterance, state, language)
        drafter = yield from drafts.drafter(last.tokens, last.settled, meter)
        generation = yield from whisper.write(
            state, request, language, drafter=drafter, should_stop=ends_in_loop, prefix=prefix
        )
    finally:
        whisper.decoder.release(state)

    if not generation.ended:
        return last  # a loop is not worth showing, and the next partial hears more
    tokens = prefix + generation.output[:-1]
    agreed = 0
    if may_settle and language == last.language:
        while agreed < min(len(tokens), len(last.tokens)) and tokens[agreed] == last.tokens[agreed]:
            agreed += 1
    # A word is complete only once both readings go on past it.
    pieces = split_words(tokens, whisper.vocabulary, is_spaced(language, request))
    settled = max((piece.first for piece in pieces if piece.first < agreed), default=0)
    return Hypothesis(language, tokens, max(settled, last.settled))
