"""An utterance's final text.

Greedy decoding with no prompt comes first. It decides the language, whether the sound is speech, and whether
the checks in `result.py` call for a retry. The prompt and the beam search then refine that text, so neither
can erase or invent speech.
"""

import math
from dataclasses import dataclass, replace

from foretell.asr.language import LanguagePrior, language_prior
from foretell.asr.recognizer import UtteranceContext
from foretell.asr.segmenter import Utterance
from foretell.asr.whisper.audio import full_window
from foretell.asr.whisper.decoding import DecodingTask, Hypothesis
from foretell.asr.whisper.model import DecodingOptions, Whisper
from foretell.asr.whisper.result import DecodingResult, same_speech
from foretell.decoding.jobs import Job, Meter
from foretell.models.whisper import Window

_SPLIT_SECONDS = 1.5  # of speech aligned to one token; less is often a laugh or a long number
_MAX_SPLIT_DEPTH, _MAX_TAIL_DEPTH = 2, 4
_MAX_SEARCHES = 4
_MAX_GROWTH, _SPARE_BYTES = 1.1, 10  # how far hot words may lengthen the greedy text

_MIN_LANGUAGE_ODDS = 0.2  # a language with at least these odds against the best one is decoded too
_MAX_LANGUAGES = 3
_TEXT_WEIGHT = 0.5  # of a text's log-probability against those odds; Whisper is too sure of its English
_LOOKAHEAD_CONFIDENCE = 0.8  # a detection below this may consult the next utterance

NBest = list[DecodingResult]
"""Results for the same audio, best first. There is one, unless there was a beam search."""


@dataclass(frozen=True)
class FinalDecoder:
    whisper: Whisper
    options: DecodingOptions
    meter: Meter
    context: UtteranceContext

    def transcribe(self, utterance: Utterance, hypothesis: Hypothesis, depth: int = 0) -> Job[list[NBest]]:
        """An n-best list for each part of the utterance: usually one, none for noise, several after a split.

        `hypothesis` is the last partial. When this recurses into a part, it has the language of the whole.
        """
        task = DecodingTask(self.whisper, utterance, self.options, self.meter)
        window, retry = self.options.window(utterance), self.options.request.retry
        inherited = {hypothesis.language: 1.0} if depth else {}
        prior = {**language_prior(self.context.finals), **inherited}
        greedy = yield from task.decode(window, hypothesis, prior)
        greedy = yield from self._choose_language(task, window, greedy, inherited)

        if window is not full_window():
            if retry and not greedy.is_noise and (greedy.is_incomplete or greedy.may_be_noise):
                self.meter.lossy.add("window_retry")
                window, fitted = full_window(), greedy
                greedy = yield from task.decode(window, Hypothesis(fitted.language, fitted.tokens))
                # The same text leaves the same speech out, even if the new alignment hides that.
                if greedy.tokens == fitted.tokens and fitted.drops_ending:
                    greedy = replace(greedy, token_starts=fitted.token_starts)
            else:
                self.meter.lossy.add("fitted_window")
        if greedy.is_noise or greedy.is_hallucination:
            return []

        # On any window Whisper may skip a sentence, most often one that repeats the last or follows a change
        # of speaker, or run out of positions in a dense script. It does neither on shorter pieces.
        skipped = not greedy.ended or max(greedy.speech_per_token) > _SPLIT_SECONDS
        if skipped and retry and depth < _MAX_SPLIT_DEPTH and utterance.seconds > 2 * _SPLIT_SECONDS:
            self.meter.lossy.add("split_retry")
            parts = []
            for half in utterance.halves():
                parts += yield from self.transcribe(half, Hypothesis(greedy.language), depth + 1)
            if parts:
                return parts
        nbest = yield from self._apply_prompt_and_search(task, window, greedy)
        if nbest[0].drops_ending and retry and depth < _MAX_TAIL_DEPTH:
            return [nbest, *(yield from self._transcribe_tail(nbest[0], depth))]
        return [nbest]

    def _transcribe_tail(self, result: DecodingResult, depth: int) -> Job[list[NBest]]:
        """Decode the speech after the text's end. It is often a laugh, so only confident text is kept."""
        tail = result.utterance.tail(float(result.token_starts[-1]))
        parts = yield from self.transcribe(tail, Hypothesis(result.language), depth + 1)
        if parts := [nbest for nbest in parts if not nbest[0].is_low_confidence]:
            self.meter.lossy.add("split_retry")
        return parts

    def _choose_language(
        self, task: DecodingTask, window: Window, guess: DecodingResult, inherited: LanguagePrior
    ) -> Job[DecodingResult]:
        """If the detection is unclear, decode in each plausible language and keep the best text.

        `guess` may have been decoded before the earlier finals were known, so it only saves one decoding.
        """
        detection = task.detections[window]
        if detection.is_clear:
            return guess
        finals = yield from self.context.wait_for_finals()
        prior: LanguagePrior = {**language_prior(finals), **inherited}
        following = self.context.next_utterance
        established = inherited or prior.get(detection.language, 0) > 0.5
        if following is not None and not established and detection.confidence < _LOOKAHEAD_CONFIDENCE:
            next_task = DecodingTask(self.whisper, following, self.options, self.meter)
            next_detection = yield from next_task.detect_language(self.options.window(following))
            prior = language_prior(finals, next_detection)

        scored: list[tuple[float, DecodingResult]] = []
        for language, odds in detection.rank(prior)[:_MAX_LANGUAGES]:
            if odds < _MIN_LANGUAGE_ODDS:
                break
            result = guess
            if language != guess.language:
                result = yield from task.decode(window, Hypothesis(language))
            if not scored and (result.is_noise or result.is_hallucination):
                return result  # given more languages, Whisper would find confident text for any sound
            if not (scored and result.is_garbled):  # a few wild tokens can outscore a whole sentence
                scored.append((math.log(odds) + _TEXT_WEIGHT * result.penalized_logprob, result))
        return max(scored, key=lambda pair: pair[0])[1]

    def _apply_prompt_and_search(
        self, task: DecodingTask, window: Window, best: DecodingResult
    ) -> Job[NBest]:
        options, decode = self.options, self.whisper.tokenizer.decode
        if not any(map(str.isalnum, decode(best.tokens))):
            return [best]
        if options.prompt:
            if options.prompt_was_trimmed:
                self.meter.lossy.add("trimmed_prompt")
            # Whisper skips speech that the prompt seems to cover, and may complete or echo the prompt.
            prompted = yield from task.decode_with_prompt(window, best)
            if prompted.ended and same_speech(decode(best.tokens), decode(prompted.tokens)):
                best = prompted
            else:
                self.meter.lossy.add("ignored_prompt")
                options = options.without_prompt()
        return (yield from self._search(task, window, options, best)) if options.beam_size > 1 else [best]

    def _search(
        self, task: DecodingTask, window: Window, options: DecodingOptions, greedy: DecodingResult
    ) -> Job[NBest]:
        """Beam search, without the hypotheses that score well by skipping speech or by adding hot words."""
        decode = self.whisper.tokenizer.decode
        greedy_text = decode(greedy.tokens)
        max_bytes = _MAX_GROWTH * len(greedy_text.encode()) + _SPARE_BYTES if options.hot_words else math.inf

        def acceptable(result: DecodingResult) -> bool:
            text = decode(result.tokens)
            return (
                (greedy.is_incomplete or not result.is_incomplete)
                and (not options.prompt or same_speech(greedy_text, text))
                and len(text.encode()) <= max_bytes
            )

        if options.hot_words:
            self.meter.lossy.add("hot_words")
        for _ in range(_MAX_SEARCHES if options.hot_words else 1):
            if nbest := [*filter(acceptable, (yield from task.beam_search(window, options, greedy)))]:
                return nbest
            options = replace(options, hot_words=options.hot_words.halved())
        return [greedy]
