"""An utterance's final text.

Greedy decoding with no prompt comes first. It settles the language, whether the sound is speech, and what the
guard retries. The prompt and the beam search then refine that text, so neither can erase or invent speech.
"""

import math
from dataclasses import dataclass, replace

from foretell.asr.context import Context
from foretell.asr.language import Prior, language_prior
from foretell.asr.segmenter import Utterance
from foretell.asr.whisper.attempts import Attempts
from foretell.asr.whisper.model import Request, Whisper
from foretell.asr.whisper.partial import Hypothesis
from foretell.asr.whisper.reading import Reading, same_speech
from foretell.asr.whisper.window import first_window, full_window
from foretell.decoding.engine import Job, Meter
from foretell.models.whisper import Window

_UNREAD = 1.5  # seconds of speech under one token; less is often a laugh or a long number
_MOST_SPLITS = 2
_MOST_SEARCHES = 4
_GROWTH, _SPARE_BYTES = 1.1, 10  # how far hot words may lengthen the greedy text

_CLOSE_ODDS = 0.2  # a language with at least these odds against the best one is decoded too
_MOST_LANGUAGES = 3
_TEXT_WEIGHT = 0.5  # of a text's log-probability against the odds; Whisper is too sure of its English
_LOOK_AHEAD_BELOW = 0.8  # the confidence of a detection below which the next utterance may be consulted

Ranking = list[Reading]
"""Readings of the same audio, best first. There is one, unless there was a beam search."""


@dataclass(frozen=True)
class FinalDecoder:
    whisper: Whisper
    request: Request
    meter: Meter
    context: Context

    def recognize(self, utterance: Utterance, hypothesis: Hypothesis, depth: int = 0) -> Job[list[Ranking]]:
        """One ranking as a rule, none for noise, and several if the utterance had to be read in parts.

        `depth` is above 0 for such a part, and `hypothesis` then has the language of the whole.
        """
        options = self.request.options
        attempts = Attempts(self.whisper, utterance, self.request, self.meter)
        window = first_window(len(utterance.samples), options.window)
        whole = {hypothesis.language: 1.0} if depth else {}
        prior = {**language_prior(self.context.finals), **whole}
        greedy = yield from attempts.detect_and_decode(window, hypothesis, prior)
        greedy = yield from self._choose_language(attempts, window, greedy, whole)

        if window is not full_window():
            if options.retry and not greedy.is_noise and (greedy.doubtful or greedy.may_be_noise):
                self.meter.lossy.add("window_retry")
                window, fitted = full_window(), greedy
                greedy = yield from attempts.decode(window, fitted.language, fitted.tokens)
                if greedy.tokens == fitted.tokens and fitted.drops_ending:
                    greedy = replace(greedy, starts=fitted.starts)  # the same text leaves the same speech out
            else:
                self.meter.lossy.add("fitted_window")
        if greedy.is_noise or greedy.is_invented:
            return []

        # On any window Whisper may skip a sentence, most often one that repeats the last or follows a change
        # of speaker, or run out of positions in a dense script. It does neither on shorter pieces.
        incomplete = not greedy.ended or max(greedy.spans) > _UNREAD
        if incomplete and options.retry and depth < _MOST_SPLITS and utterance.seconds > 2 * _UNREAD:
            self.meter.lossy.add("split_retry")
            rankings = []
            for half in utterance.halves():
                rankings += yield from self.recognize(half, Hypothesis(greedy.language), depth + 1)
            if rankings:
                return rankings
        rankings = [(yield from self._refine(attempts, window, greedy))]
        if rankings[0][0].drops_ending and options.retry and depth < 2 * _MOST_SPLITS:
            rankings += yield from self._recognize_rest(rankings[0][0], depth)
        return rankings

    def _recognize_rest(self, reading: Reading, depth: int) -> Job[list[Ranking]]:
        """The speech after the text's end. It is often a laugh, so only confident text is kept."""
        rest = reading.utterance.tail(float(reading.starts[-1]))
        rankings = yield from self.recognize(rest, Hypothesis(reading.language), depth + 1)
        if rankings := [ranking for ranking in rankings if not ranking[0].is_unsure]:
            self.meter.lossy.add("split_retry")
        return rankings

    def _choose_language(
        self, attempts: Attempts, window: Window, guess: Reading, whole: Prior
    ) -> Job[Reading]:
        """`guess` may have been decoded before the earlier finals were known. The result ignores that."""
        detection = attempts.detections[window]
        if detection.is_clear:
            return guess
        finals = yield from self.context.wait_for_finals()
        prior = {**language_prior(finals), **whole}
        following = self.context.next_utterance
        established = prior.get(detection.language, 0) > 0.5
        if following is not None and not (whole or established) and detection.confidence < _LOOK_AHEAD_BELOW:
            ahead = Attempts(self.whisper, following, self.request, self.meter)
            first = first_window(len(following.samples), self.request.options.window)
            prior = language_prior(finals, (yield from ahead.detect(first)))

        scored: list[tuple[float, Reading]] = []
        for language, odds in detection.rank(prior)[:_MOST_LANGUAGES]:
            if odds < _CLOSE_ODDS:
                break
            reading = guess if language == guess.language else (yield from attempts.decode(window, language))
            if not scored and (reading.is_noise or reading.is_invented):
                return reading  # given more languages, Whisper would find confident text for any sound
            if not (scored and reading.is_garbled):  # a few wild tokens can outscore a whole sentence
                scored.append((math.log(odds) + _TEXT_WEIGHT * reading.evidence, reading))
        return max(scored, key=lambda pair: pair[0])[1]

    def _refine(self, attempts: Attempts, window: Window, greedy: Reading) -> Job[Ranking]:
        request, decode = self.request, self.whisper.vocabulary.decode
        if not any(map(str.isalnum, decode(greedy.tokens))):
            return [greedy]
        if request.context:
            if request.trimmed:
                self.meter.lossy.add("trimmed_prompt")
            # Whisper skips speech that the prompt seems to cover, and may complete or echo the prompt.
            prompted = yield from attempts.decode_with_prompt(window, greedy)
            if prompted.ended and same_speech(decode(greedy.tokens), decode(prompted.tokens)):
                greedy = prompted
            else:
                self.meter.lossy.add("ignored_prompt")
                request = request.without_prompt()
        return (yield from self._search(attempts, window, request, greedy)) if request.beam > 1 else [greedy]

    def _search(self, attempts: Attempts, window: Window, request: Request, greedy: Reading) -> Job[Ranking]:
        """A search gains by leaving speech unread, and a bonus by adding words. Such readings are refused."""
        decode = self.whisper.vocabulary.decode
        text = decode(greedy.tokens)
        most = _GROWTH * len(text.encode()) + _SPARE_BYTES if request.boost else math.inf

        def acceptable(reading: Reading) -> bool:
            found = decode(reading.tokens)
            complete = (greedy.doubtful or not reading.doubtful) and (
                not request.context or same_speech(text, found)
            )
            return complete and len(found.encode()) <= most

        if request.boost:
            self.meter.lossy.add("hot_words")
        for _ in range(_MOST_SEARCHES if request.boost else 1):
            if ranking := [*filter(acceptable, (yield from attempts.search(window, request, greedy)))]:
                return ranking
            request = replace(request, boost=request.boost.halved())
        return [greedy]
