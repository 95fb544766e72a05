"""Beam search over Whisper's text, with a bonus for hot words.

It calls the verify step directly, outside the decode loop. Each beam has its own slot of KV rows for its
text, and all beams share the audio's rows.
"""

import time
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from foretell.asr.hot_words import Match
from foretell.asr.whisper.model import DecodingOptions, Whisper
from foretell.asr.whisper.result import DecodingResult, ends_in_loop
from foretell.asr.whisper.tokenizer import WhisperTokenizer
from foretell.decoding.draft import Draft
from foretell.decoding.drafters.recycling import top_tokens
from foretell.decoding.jobs import Job, Meter
from foretell.decoding.loop import verify
from foretell.models.cache import KVCache
from foretell.models.whisper import WhisperState

_PRUNE_MARGIN = 12.0  # a hypothesis this many nats behind the best is dropped


@dataclass(frozen=True)
class Beam:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    features: list[Tensor] = field(default_factory=list)
    score: float = 0.0
    """The log-probability, plus the bonuses for hot words."""
    match: Match = ()
    slot: int = 0
    rewarded: frozenset[str] = frozenset()
    """Hot words that have had their bonus. Each gets it once, or Whisper would repeat the word to gain."""


class _Extension(NamedTuple):
    score: float
    parent: int
    token: int
    logprob: float
    match: Match
    rewarded: frozenset[str]


class OutOfRows(Exception):
    """A search filled its slots while some beams were still growing."""


def rows_per_beam(
    whisper: Whisper, options: DecodingOptions, greedy: DecodingResult, seconds: float
) -> tuple[int, int]:
    """The KV rows for a text a little longer than the greedy one, and for faster speech than anyone's."""
    most = min(len(options.prompt) + 32 + round(16 * seconds), whisper.config.max_target_positions)
    return min(len(options.prompt) + 32 + len(greedy.tokens) * 5 // 4, most), most


def beam_search(
    whisper: Whisper,
    state: WhisperState,
    options: DecodingOptions,
    greedy: DecodingResult,
    meter: Meter,
    most_rows: int,
) -> Job[list[Beam]]:
    """The hypotheses that ended, best first. `state.beam_kv` is split into a slot for each beam.

    Raises `OutOfRows` if the search needs more than these slots, and they have fewer than `most_rows`.
    """
    decoder, eot, width = whisper.decoder, whisper.tokenizer.eot, options.beam_size
    prompt = whisper.tokenizer.initial_tokens(options.prompt, greedy.language, options.request.task)
    rows = state.beam_kv.capacity // width
    slots = [replace(state, cache=KVCache(state.beam_kv.start + i * rows, rows)) for i in range(width)]
    verify(decoder, [(slots[0], prompt[:-1], Draft())])
    slots[0].cache.length = len(prompt) - 1
    beams, ended = [Beam()], list[Beam]()
    for _ in range(rows - len(prompt) + 1):
        yield None
        began = time.perf_counter()
        _, _, output = verify(decoder, [(slots[b.slot], [(b.tokens or prompt)[-1]], Draft()) for b in beams])
        for beam in beams:
            slots[beam.slot].cache.length += 1
        logits = decoder.logits(output.hidden)  # [beams, vocabulary]
        whisper.suppress_blank(logits, beams[0].tokens, Draft())
        assert output.features is not None
        extended = _extend(beams, logits.float().log_softmax(1), output.features, options, whisper.tokenizer)

        ended += [beam for beam in extended[:width] if beam.tokens[-1] == eot]
        ended.sort(key=lambda beam: -beam.score)
        # A partial bonus may be taken back, so it does not raise the threshold for the other beams.
        best = max(beam.score - options.hot_words.partial_bonus(beam.match) for beam in extended + ended)
        threshold = best - _PRUNE_MARGIN
        if len(ended) >= width:
            threshold = max(threshold, ended[width - 1].score)
        beams = [beam for beam in extended if beam.tokens[-1] != eot and beam.score > threshold]
        # People repeat themselves too, so a loop is dropped only when it outgrows the greedy text.
        beams = [b for b in beams if len(b.tokens) <= len(greedy.tokens) or not ends_in_loop(b.tokens)]
        del beams[width:]

        # Beams with the same parent cannot share its slot, so all but the first get a copy of it.
        free = [*set(range(width)) - {beam.slot for beam in beams}]
        for index, beam in enumerate(beams):
            if any(other.slot == beam.slot for other in beams[:index]):
                beams[index] = fork = replace(beam, slot=free.pop())
                source = slots[beam.slot].cache
                decoder.pool.copy(source, slots[fork.slot].cache, source.length)
        meter.tokens, meter.passes = meter.tokens + 1, meter.passes + 1
        meter.decode_seconds += time.perf_counter() - began
        if not beams:
            break
    if beams and rows < most_rows:
        raise OutOfRows
    return ended[:width]


def _extend(
    beams: list[Beam],
    logprobs: Tensor,
    features: Tensor,
    options: DecodingOptions,
    tokenizer: WhisperTokenizer,
) -> list[Beam]:
    """The best one-token extensions, best first, by each beam's top tokens and top hot-word tokens."""
    width, hot_words, extensions = options.beam_size, options.hot_words, []
    top = top_tokens(logprobs, width + 1)[1].tolist()
    for row, (beam, tokens) in enumerate(zip(beams, top, strict=True)):
        if boosted := [*hot_words.continuations(beam.match)]:
            likeliest = logprobs[row, boosted].topk(min(2 * width, len(boosted))).indices.tolist()
            tokens = [*{*tokens, *(boosted[index] for index in likeliest)}]
        for token, logprob in zip(tokens, logprobs[row, tokens].tolist(), strict=True):
            match, change = hot_words.step(beam.match, token)
            rewarded, (phrase, bonus) = beam.rewarded, hot_words.completed(beam.match, token)
            if phrase:
                word = tokenizer.decode(phrase).strip().lower()
                change, rewarded = change - bonus * (word in rewarded), rewarded | {word}
            extensions.append(_Extension(beam.score + logprob + change, row, token, logprob, match, rewarded))
    extensions.sort(key=lambda extension: extension[:3], reverse=True)
    # The best one without partial bonuses goes second at worst, so false starts cannot crowd it out.
    unbiased = extensions.index(max(extensions, key=lambda e: e.score - hot_words.partial_bonus(e.match)))
    extensions.insert(min(unbiased, 1), extensions.pop(unbiased))
    return [
        Beam(
            [*beams[row].tokens, token],
            [*beams[row].logprobs, logprob],
            [*beams[row].features, features[row]],
            score,
            match,
            beams[row].slot,
            rewarded,
        )
        for score, row, token, logprob, match, rewarded in extensions[: 2 * width]
    ]
