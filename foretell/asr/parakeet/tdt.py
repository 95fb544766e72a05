"""Greedy decoding and beam search for a token-and-duration transducer (TDT).

Each step reads one encoder frame and the predictor's state, and gives a token or the blank, and a number of
frames to advance by.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foretell.asr.hot_words import ContextGraph, Match
from foretell.asr.parakeet.hypothesis import Emission, Hypothesis, TokenMask
from foretell.kernels.torch.transducer import NO_TOKEN
from foretell.models.transducer import Transducer

_STEPS_PER_YIELD = 16
_MIN_TOKEN_LOGPROB = -10.0  # a token below this is tried only if it continues a hot word
_MAX_TOKENS = 16  # of those above it, besides any that start a hot word
_DURATION_MARGIN = 3.0  # a duration this many nats below the likeliest is not tried
_PRUNE_MARGIN = 8.0  # a path this many nats behind one that is at least as far on is dropped


@dataclass(eq=False, slots=True)
class _Predictor:
    state: Tensor
    token: int
    """The token that the state has still to read, or `NO_TOKEN`. A beam drops most before they are read."""


def _logit_bias(model: Transducer, suppress: TokenMask | None) -> Tensor:
    bias = torch.zeros(model.vocab_size + len(model.durations))
    if suppress is not None:
        bias.numpy()[: model.vocab_size][suppress] = -np.inf
    return bias.to(model.zero_state)


def _step(
    model: Transducer, predictors: Sequence[_Predictor], frames: list[Tensor], biases: list[Tensor]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each row, the log-probabilities of the tokens and of the durations. The predictors catch up."""
    tokens, states = [p.token for p in predictors], torch.stack([p.state for p in predictors])
    states, logprobs = model.step(tokens, states, torch.stack(frames), torch.stack(biases))
    for predictor, state in zip(predictors, states.unbind(), strict=True):
        predictor.state, predictor.token = state, NO_TOKEN
    return [(row[: model.vocab_size], row[model.vocab_size :]) for row in logprobs.cpu().numpy()]


def _advance(model: Transducer, token: int, duration: int, symbols: int) -> int:
    """A blank always moves on, and so does the last token that one frame may have after `symbols` others."""
    return max(model.durations[duration], token == model.blank or symbols + 1 >= model.max_symbols_per_step)


@dataclass
class _Greedy:
    frames: Sequence[Tensor]
    logit_bias: Tensor
    predictor: _Predictor
    frame: int = 0
    symbols: int = 0
    emissions: list[Emission] = field(default_factory=list)


@dataclass(frozen=True)
class GreedyDecoder:
    """Decodes several utterances in step, so that they share each read of the weights. It is an `Encoder`."""

    model: Transducer
    batch_frames: int = 4_096

    def encode(
        self, inputs: Sequence[tuple[Tensor, TokenMask | None]]
    ) -> Generator[None, None, list[Hypothesis]]:
        model, steps = self.model, 0
        rows = [
            _Greedy(encoded.unbind(), _logit_bias(model, suppress), _Predictor(model.zero_state, model.blank))
            for encoded, suppress in inputs
        ]
        while active := [row for row in rows if row.frame < len(row.frames)]:
            predictors, frames = [row.predictor for row in active], [row.frames[row.frame] for row in active]
            logprobs = _step(model, predictors, frames, [row.logit_bias for row in active])
            for row, (tokens, durations) in zip(active, logprobs, strict=True):
                token = int(tokens.argmax())
                end = row.frame + _advance(model, token, int(durations.argmax()), row.symbols)
                if token != model.blank:
                    row.emissions.append(Emission(token, float(tokens[token]), (row.frame, end)))
                    row.predictor.token = token
                row.frame, row.symbols = end, row.symbols + 1 if end == row.frame else 0
            if (steps := steps + 1) % _STEPS_PER_YIELD == 0:
                yield
        return [Hypothesis.of(row.emissions) for row in rows]


@dataclass(eq=False, slots=True)
class _Prefix:
    """A node in the trie of token sequences."""

    predictor: _Predictor
    match: Match
    bonus: float
    children: dict[int, "_Prefix"] = field(default_factory=dict)


class _Path(NamedTuple):
    """The alignments of one prefix that arrive at one frame."""

    logprob: float
    emissions: tuple[Emission, ...]
    """Those of the likeliest."""

    def merge(self, other: "_Path | None") -> "_Path":
        if other is None:
            return self
        likelier = self if self.logprob > other.logprob else other
        return _Path(float(np.logaddexp(self.logprob, other.logprob)), likelier.emissions)


def beam_search(
    model: Transducer, encoded: Tensor, beam_size: int, hot_words: ContextGraph, suppress: TokenMask | None
) -> Generator[None, None, list[Hypothesis]]:
    """The best texts, best first. Frames are taken in order, and each keeps its `beam_size` best prefixes."""

    def extend(prefix: _Prefix, token: int) -> _Prefix:
        if token not in prefix.children:
            match, change = hot_words.step(prefix.match, token) if hot_words else ((), 0.0)
            prefix.children[token] = _Prefix(
                _Predictor(prefix.predictor.state, token), match, prefix.bonus + change
            )
        return prefix.children[token]

    def settled(prefix: _Prefix, path: _Path) -> float:
        """The score without the bonus of an unfinished match, which may be taken back."""
        return path.logprob + prefix.bonus - hot_words.partial_bonus(prefix.match)

    length, bias = len(encoded), _logit_bias(model, suppress)
    starts = hot_words.continuations(hot_words.step((), model.blank)[0])
    paths: list[dict[_Prefix, _Path]] = [{} for _ in range(length + 1)]  # by the frame that they read next
    best = np.full(length + 1, -np.inf)  # the best settled score that has reached each frame
    paths[0][_Prefix(_Predictor(model.zero_state, model.blank), (), 0.0)] = _Path(0.0, ())
    for frame in range(length):
        for symbols in range(model.max_symbols_per_step):
            waiting, paths[frame] = paths[frame], {}
            scores = {prefix: path.logprob + prefix.bonus for prefix, path in waiting.items()}
            threshold = best[frame:].max() - _PRUNE_MARGIN
            beam = sorted((p for p in scores if scores[p] >= threshold), key=lambda p: -scores[p])[:beam_size]
            if not beam:
                break
            # The prefix that is best without partial bonuses always stays.
            if (unbiased := max(scores, key=lambda p: settled(p, waiting[p]))) not in beam:
                beam.append(unbiased)
            rows = _step(model, [p.predictor for p in beam], [encoded[frame]] * len(beam), [bias] * len(beam))
            best[frame] = -np.inf
            for prefix, (tokens, durations) in zip(beam, rows, strict=True):
                path, tried = waiting[prefix], np.flatnonzero(durations >= durations.max() - _DURATION_MARGIN)
                for token in _candidates(tokens, hot_words, prefix.match, starts):
                    logprob = float(tokens[token])
                    child = prefix if token == model.blank else extend(prefix, token)
                    for duration in tried.tolist():
                        end = min(frame + _advance(model, token, duration, symbols), length)
                        total = path.logprob + logprob + float(durations[duration])
                        if total + child.bonus >= best[end:].max() - _PRUNE_MARGIN:
                            emitted = () if child is prefix else (Emission(token, logprob, (frame, end)),)
                            merged = _Path(total, path.emissions + emitted).merge(paths[end].get(child))
                            paths[end][child], best[end] = merged, max(best[end], settled(child, merged))
        if frame % _STEPS_PER_YIELD == 0:
            yield

    hypotheses = [  # the blank ends the last word, which may complete a hot word
        Hypothesis.of(path.emissions, settled(extend(prefix, model.blank), path))
        for prefix, path in paths[length].items()
    ]
    return sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)[:beam_size]


def _candidates(logprobs: np.ndarray, hot_words: ContextGraph, match: Match, starts: set[int]) -> list[int]:
    """The tokens to try, likeliest first. `starts` are the hot words' first tokens."""
    likely = np.flatnonzero(logprobs >= min(_MIN_TOKEN_LOGPROB, logprobs.max()))
    ranked: list[int] = likely[np.argsort(-logprobs[likely], kind="stable")].tolist()
    tokens = ranked[:_MAX_TOKENS] + [token for token in ranked[_MAX_TOKENS:] if token in starts]
    if hot_words and len(match) > 1:  # more than the boundary before a word
        tokens += sorted(hot_words.continuations(match).difference(tokens))
    return tokens
