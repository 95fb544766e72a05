"""An utterance's partials, each of which costs about the same however long the utterance has grown.

Whisper's encoder is not causal, but later audio hardly changes what it makes of a sound that is a second old.
So such positions are *frozen*: later partials encode only what follows them, and attend to their cached keys
and values. The decoder likewise keeps its rows for words that settled long ago. A final uses none of this.
"""

import math
from dataclasses import dataclass, field, replace

from torch import Tensor

from foretell.asr.language import Detection, LanguagePrior
from foretell.asr.segmenter import FRAME_SECONDS, Utterance
from foretell.asr.whisper.audio import audio_positions, fitted_window, full_window, window_mel
from foretell.asr.whisper.decoding import Hypothesis
from foretell.asr.whisper.drafts import DraftSources
from foretell.asr.whisper.model import DecodingOptions, Guard, Whisper
from foretell.asr.whisper.result import NO_SPEECH_THRESHOLD, ends_in_loop
from foretell.decoding.encoding import encode
from foretell.decoding.jobs import Job, Meter, when_free
from foretell.models.whisper import EncoderInput, EncoderOutput, WhisperState

# Partials are shown in a language that the stream has not spoken once its detection has this confidence, or
# once it is likelier than all others together and the speech began this many seconds ago.
_NEW_LANGUAGE_CONFIDENCE, _MAJORITY_SECONDS = 0.7, 1.1
_DETECTION_SECONDS = 1.5  # on less audio, a detection is too weak to settle words by

# In the encoder's positions, of which a second has 50.
_RIGHT_CONTEXT = 50  # the audio that must follow a position before it is frozen
_LEFT_CONTEXT = 300  # the frozen positions that the encoder attends to

_FRESH_TOKENS = 32  # the last settled tokens are read again each time; with 6, partials had 5% more errors


@dataclass
class _Cache:
    """What one partial leaves for the next. It is outside the KV pool, so a waiting stream holds no rows."""

    encoder_kv: list[Tensor]
    """Each encoder layer's keys and values for the last frozen positions."""
    frozen: int = 0
    mel_peak: float = -math.inf
    cross_kv: list[Tensor] = field(default_factory=list)
    """The decoder's rows for all the frozen positions, in pieces."""
    text_kv: list[Tensor] = field(default_factory=list)
    """Its rows for the start sequence and the earliest settled words, in pieces."""


class PartialDecoder:
    """Words settle by LocalAgreement-2: when two partials in a row agree on them."""

    def __init__(self, whisper: Whisper, options: DecodingOptions, meter: Meter, language: str) -> None:
        # A partial uses no prompt, since nothing would check what the prompt does to it.
        self._whisper, self._options, self._meter = whisper, options.without_prompt(), meter
        self._cache = _Cache(whisper.encoder.empty_kv if options.request.window == "fit" else [])
        self.hypothesis = Hypothesis(language)
        """The last partial, which is the draft for the next partial and for the final."""

    def decode(self, utterance: Utterance, prior: LanguagePrior) -> Job[Hypothesis | None]:
        """Decode what follows the settled words. Each call's audio must continue the last one's.

        None means that there is no text yet, but that a little more audio is likely to give some.
        """
        whisper, decoder, last, cache = self._whisper, self._whisper.decoder, self.hypothesis, self._cache
        if last.settled + 16 > whisper.config.max_target_positions:
            return last  # the decoder is out of positions; the final will split the utterance
        if not last.tokens and self._is_too_early(utterance, prior):
            return None

        samples, fitted = utterance.samples, self._options.request.window == "fit"
        window = fitted_window(len(samples), cache.frozen) if fitted else full_window()
        mel = window_mel(samples, whisper.config.num_mel_bins, window, cache.mel_peak)
        input, length = EncoderInput(mel, window, cache.encoder_kv), len(window.positions)
        encoded = yield from encode(whisper.encoder, input, length)

        rows = cache.frozen + length, whisper.config.max_target_positions
        state = yield from when_free(decoder.pool, lambda: decoder.reserve(*rows))
        try:
            decoder.set_cross_kv(state, encoded.hidden, window.key_bias, cache.cross_kv)
            decoder.restore_rows(state.cache, cache.text_kv)
            if (hypothesis := (yield from self._decode(state, utterance, prior))) is None:
                return None
            self.hypothesis = hypothesis
            if fitted and hypothesis.settled > last.settled:
                self._freeze_text(state)
            # The language is detected until words settle, and for that all of the audio is encoded afresh.
            if fitted and (hypothesis.settled or utterance.seconds > 2 * _DETECTION_SECONDS):
                self._freeze_audio(state, input, encoded, audio_positions(len(samples)) - _RIGHT_CONTEXT)
        finally:
            decoder.release(state)
        return hypothesis

    def _is_too_early(self, utterance: Utterance, prior: LanguagePrior) -> bool:
        """Whether nothing would be shown, whatever the model made of the audio."""
        if utterance.is_faint and utterance.seconds < _DETECTION_SECONDS:
            return True
        surest = Detection({self.hypothesis.language: 1.0}, utterance.speech_seconds, 0.0)
        return len(self._options.languages) > 1 and not prior and not _is_likely(surest, utterance)

    def _freeze_text(self, state: WhisperState) -> None:
        pieces, hypothesis = self._cache.text_kv, self.hypothesis
        initial = self._whisper.tokenizer.initial_tokens((), hypothesis.language, "transcribe")
        end = len(initial) + hypothesis.settled - _FRESH_TOKENS
        if end > (start := sum(piece.shape[3] for piece in pieces)):
            pieces.append(self._whisper.decoder.copy_rows(state.cache, start, end))

    def _freeze_audio(
        self, state: WhisperState, input: EncoderInput, output: EncoderOutput, end: int
    ) -> None:
        cache = self._cache
        if end > cache.frozen:
            cache.cross_kv.append(self._whisper.decoder.copy_rows(state.cross_kv, cache.frozen, end))
            unfrozen = state.cross_kv.length - end
            cache.encoder_kv = [kv[:-unfrozen][-_LEFT_CONTEXT:] for kv in output.kv]
            cache.frozen, cache.mel_peak = end, max(cache.mel_peak, input.mel.max().item())

    def _decode(
        self, state: WhisperState, utterance: Utterance, prior: LanguagePrior
    ) -> Job[Hypothesis | None]:
        whisper, options, last = self._whisper, self._options, self.hypothesis
        language, may_settle = last.language, True
        if not last.settled:
            detection = whisper.detect_language(state, utterance, options.languages, self._meter)
            if detection.no_speech_prob > NO_SPEECH_THRESHOLD:
                return Hypothesis(language)
            language, overdue = detection.rank(prior)[0][0], utterance.seconds > 2 * _DETECTION_SECONDS
            if not (overdue or detection.is_clear or language in prior or _is_likely(detection, utterance)):
                # Text in the wrong language is worse than none.
                return None if not last.tokens and _since_onset(utterance) < _DETECTION_SECONDS else last
            confirmed = language == detection.language and utterance.seconds > _DETECTION_SECONDS
            may_settle = len(options.languages) == 1 or confirmed or overdue

        if self._cache.frozen and options.request.draft != "none":  # the other drafters need all of the audio
            options = replace(options, request=replace(options.request, draft="hypothesis"))
        prefix = last.tokens[: last.settled]
        sources = DraftSources(whisper, options, utterance, state, language)
        drafter = yield from sources.drafter(last.tokens, self._meter, last.settled)
        generation = yield from whisper.generate(
            state, options, language, drafter, Guard(ends_in_loop), prefix
        )
        if not generation.ended:
            return last  # a loop is not worth showing, and the next partial has more audio

        tokens, agreed = prefix + generation.output[:-1], 0
        if may_settle and language == last.language:
            while agreed < min(len(tokens), len(last.tokens)) and tokens[agreed] == last.tokens[agreed]:
                agreed += 1
        # A word is complete only once both partials agree on the start of the next one.
        words = whisper.tokenizer.split_words(tokens, options.is_spaced(language))
        settled = max((word.start for word in words if word.start < agreed), default=0)
        return Hypothesis(language, tokens, max(settled, last.settled))


def _since_onset(utterance: Utterance) -> float:
    return (len(utterance.voiced) - int(utterance.voiced.argmax())) * FRAME_SECONDS


def _is_likely(detection: Detection, utterance: Utterance) -> bool:
    has_majority = detection.probs[detection.language] > 0.5 and _since_onset(utterance) > _MAJORITY_SECONDS
    return has_majority or detection.confidence > _NEW_LANGUAGE_CONFIDENCE
