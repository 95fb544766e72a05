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
from foretell.models.transducer import Transducer

_STEPS_PER_YIELD = 16
_MIN_TOKEN_LOGPROB = -10.0  # a token below this is tried only if it continues a hot word
_MAX_TOKENS = 16  # of those above it
_DURATION_MARGIN = 3.0  # a duration this many nats below the likeliest is not tried
_PRUNE_MARGIN = 8.0  # a path this many nats behind one that is at least as far on is dropped


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max()
    logprobs: np.ndarray = shifted - np.log(np.exp(shifted).sum())
    return logprobs


def _step(
    model: Transducer, frames: Sequence[Tensor], states: Sequence[Tensor], masks: Sequence[TokenMask | None]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each row, the log-probabilities of the tokens and of the durations."""
    logits = model.joint(torch.stack(list(frames)), torch.stack(list(states))).cpu().numpy()
    tokens, durations = logits[:, : model.vocab_size], logits[:, model.vocab_size :]
    for row, mask in zip(tokens, masks, strict=True):
        if mask is not None:
            row[mask] = -np.inf
    return [(_log_softmax(a), _log_softmax(b)) for a, b in zip(tokens, durations, strict=True)]


def _advance(model: Transducer, token: int, duration: int, symbols: int) -> int:
    """A blank always moves on, and so does the last token that one frame may have after `symbols` others."""
    return max(model.durations[duration], token == model.blank or symbols + 1 >= model.max_symbols_per_step)


@dataclass
class _Greedy:
    encoded: Tensor
    suppress: TokenMask | None
    state: Tensor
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
        rows = [_Greedy(encoded, suppress, model.initial_state) for encoded, suppress in inputs]
        while active := [row for row in rows if row.frame < len(row.encoded)]:
            frames, states = [row.encoded[row.frame] for row in active], [row.state for row in active]
            emitted = []
            for row, (tokens, durations) in zip(
                active, _step(model, frames, states, [row.suppress for row in active]), strict=True
            ):
                token = int(tokens.argmax())
                end = row.frame + _advance(model, token, int(durations.argmax()), row.symbols)
                if token != model.blank:
                    row.emissions.append(Emission(token, float(tokens[token]), (row.frame, end)))
                    emitted.append(row)
                row.frame, row.symbols = end, row.symbols + 1 if end == row.frame else 0
            if emitted:
                last_tokens = [row.emissions[-1].token for row in emitted]
                after = model.predict(last_tokens, torch.stack([row.state for row in emitted]))
                for row, state in zip(emitted, after, strict=True):
                    row.state = state
            if (steps := steps + 1) % _STEPS_PER_YIELD == 0:
                yield
        return [Hypothesis.of(row.emissions) for row in rows]


@dataclass(eq=False, slots=True)
class _Prefix:
    """A node in the trie of token sequences."""

    token: int
    match: Match
    bonus: float
    state: Tensor
    """The predictor's state. It is the parent's until `is_ready`, since most prefixes are never extended."""
    is_ready: bool = False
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
            prefix.children[token] = _Prefix(token, match, prefix.bonus + change, prefix.state)
        return prefix.children[token]

    def settled(prefix: _Prefix, path: _Path) -> float:
        """The score without the bonus of an unfinished match, which may be taken back."""
        return path.logprob + prefix.bonus - hot_words.partial_bonus(prefix.match)

    length = len(encoded)
    paths: list[dict[_Prefix, _Path]] = [{} for _ in range(length + 1)]  # by the frame that they read next
    best = np.full(length + 1, -np.inf)  # the best settled score that has reached each frame
    paths[0][_Prefix(model.blank, (), 0.0, model.initial_state, is_ready=True)] = _Path(0.0, ())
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
            if new := [prefix for prefix in beam if not prefix.is_ready]:
                states = model.predict([p.token for p in new], torch.stack([p.state for p in new]))
                for prefix, state in zip(new, states, strict=True):
                    prefix.state, prefix.is_ready = state, True
            rows = _step(model, [encoded[frame]] * len(beam), [p.state for p in beam], [suppress] * len(beam))
            best[frame] = -np.inf
            for prefix, (tokens, durations) in zip(beam, rows, strict=True):
                path, tried = waiting[prefix], np.flatnonzero(durations >= durations.max() - _DURATION_MARGIN)
                for token in _candidates(tokens, hot_words, prefix.match):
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


def _candidates(logprobs: np.ndarray, hot_words: ContextGraph, match: Match) -> list[int]:
    """The tokens to try, likeliest first."""
    likely = np.flatnonzero(logprobs >= min(_MIN_TOKEN_LOGPROB, logprobs.max()))
    tokens: list[int] = likely[np.argsort(-logprobs[likely], kind="stable")[:_MAX_TOKENS]].tolist()
    if hot_words and len(match) > 1:  # more than the boundary before a word
        tokens += sorted(hot_words.continuations(match).difference(tokens))
    return tokens
