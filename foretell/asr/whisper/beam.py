"""Beam search over Whisper's text, with a bonus for hot words.

It calls the verify step directly. Each beam has its own rows for the text, and all share the audio's.
"""

import time
from dataclasses import dataclass, field, replace

from torch import Tensor

from foretell.asr.hot_words import State
from foretell.asr.whisper.model import Request, Whisper
from foretell.asr.whisper.reading import Reading, ends_in_loop
from foretell.asr.whisper.vocabulary import Vocabulary
from foretell.decoding.draft import Draft
from foretell.decoding.drafters.recycling import top_tokens
from foretell.decoding.engine import Job, Meter
from foretell.decoding.loop import verify
from foretell.models.cache import KVCache
from foretell.models.whisper import WhisperState

_MARGIN = 12.0  # a hypothesis this far behind the best is dropped


@dataclass(frozen=True)
class Beam:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    features: list[Tensor] = field(default_factory=list)
    score: float = 0.0
    """With the bonus."""
    phrase: State = ()
    lane: int = 0
    """Which rows hold its text."""
    earned: frozenset[str] = frozenset()
    """A hot word pays once. Whisper finds a repeat cheap: it needs no help, and would repeat for the pay."""


def lane_rows(whisper: Whisper, request: Request, seconds: float) -> int:
    """Room for the prompt and for faster speech than anyone's, in a dense script."""
    return min(len(request.context) + 32 + round(16 * seconds), whisper.config.max_target_positions)


def search(
    whisper: Whisper, state: WhisperState, request: Request, greedy: Reading, meter: Meter
) -> Job[list[Beam]]:
    """Hypotheses that ended, best first. `state.spare` is split among the beams."""
    decoder, width, boost = whisper.decoder, request.beam, request.boost
    prompt = whisper.vocabulary.prompt(request.context, greedy.language, request.options.task)
    rows = state.beam_kv.capacity // width
    lanes = [replace(state, cache=KVCache(state.beam_kv.start + i * rows, rows)) for i in range(width)]
    verify(decoder, [(lanes[0], prompt[:-1], Draft())])
    lanes[0].cache.length = len(prompt) - 1
    beams, ended = [Beam()], list[Beam]()
    for _ in range(rows - len(prompt) + 1):
        yield None
        began = time.perf_counter()
        _, _, output = verify(decoder, [(lanes[b.lane], [(b.tokens or prompt)[-1]], Draft()) for b in beams])
        for beam in beams:
            lanes[beam.lane].cache.length += 1
        logits = decoder.logits(output.hidden)
        whisper.ban_blank_start(logits, beams[0].tokens, Draft())
        assert output.features is not None
        grown = _grow(beams, logits.float().log_softmax(1), output.features, request, whisper.vocabulary)

        ended += [beam for beam in grown[:width] if beam.tokens[-1] == whisper.vocabulary.end]
        ended.sort(key=lambda beam: -beam.score)
        # An advance may be paid back, so it does not raise the bar for the others.
        floor = max(beam.score - boost.advance(beam.phrase) for beam in grown + ended) - _MARGIN
        if len(ended) >= width:
            floor = max(floor, ended[width - 1].score)
        going = (beam for beam in grown if beam.tokens[-1] != whisper.vocabulary.end and beam.score > floor)
        # People repeat themselves too, so a loop is dropped only when it outgrows the greedy reading.
        beams = [b for b in going if len(b.tokens) <= len(greedy.tokens) or not ends_in_loop(b.tokens)][
            :width
        ]
        free = [*set(range(width)) - {beam.lane for beam in beams}]
        for index, beam in enumerate(beams):
            if any(other.lane == beam.lane for other in beams[:index]):
                beams[index] = fork = replace(beam, lane=free.pop())
                source = lanes[beam.lane].cache
                decoder.pool.copy(source, lanes[fork.lane].cache, source.length)
        meter.tokens, meter.passes = meter.tokens + 1, meter.passes + 1
        meter.decode_seconds += time.perf_counter() - began
        if not beams:
            break
    return ended[:width]


def _grow(
    beams: list[Beam], logprobs: Tensor, features: Tensor, request: Request, vocabulary: Vocabulary
) -> list[Beam]:
    """The best extensions, best first, from each beam's likeliest tokens and likeliest steps of hot words."""
    width, boost, steps = request.beam, request.boost, []
    for row, (beam, tokens) in enumerate(
        zip(beams, top_tokens(logprobs, width + 1)[1].tolist(), strict=True)
    ):
        if boosted := [*boost.continuations(beam.phrase)]:
            likeliest = logprobs[row, boosted].topk(min(2 * width, len(boosted))).indices.tolist()
            tokens = [*{*tokens, *(boosted[index] for index in likeliest)}]
        for token, logprob in zip(tokens, logprobs[row, tokens].tolist(), strict=True):
            phrase, bonus = boost.step(beam.phrase, token)
            earned, (completed, reward) = beam.earned, boost.completed(beam.phrase, token)
            if completed:
                word = vocabulary.decode(completed).strip().lower()
                bonus, earned = bonus - reward * (word in earned), earned | {word}
            steps.append((beam.score + logprob + bonus, row, token, logprob, phrase, earned))
    steps.sort(key=lambda step: step[:3], reverse=True)
    # The step that is best without its advance goes second at worst, so false starts cannot crowd it out.
    soundest = max(steps, key=lambda step: step[0] - boost.advance(step[4]))
    steps.insert(min(steps.index(soundest), 1), steps.pop(steps.index(soundest)))
    return [
        Beam(
            [*beams[row].tokens, token],
            [*beams[row].logprobs, logprob],
            [*beams[row].features, features[row]],
            score,
            phrase,
            beams[row].lane,
            earned,
        )
        for score, row, token, logprob, phrase, earned in steps[: 2 * width]
    ]
