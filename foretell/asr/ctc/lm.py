"""The label-context head's language model: an LSTM over labels, interpolated with a lexicon's counts."""

from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from torch import Tensor, nn

_HIDDEN_SIZE = 256
_LEXICON_WEIGHT = 0.6  # in a geometric mean with the LSTM
_SMOOTHING = 1.0  # the count that the LSTM adds to the lexicon's, so that an unlisted word can be spelled
_LM_WEIGHT, _LABEL_BONUS = 0.33, 0.65  # beside the acoustic model's log-probabilities
_BEAM_SIZE, _PRUNE_MARGIN = 6, 5.0


class Lstm(nn.Module):
    def __init__(self, labels: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(labels, 32)
        self.lstm = nn.LSTM(32, _HIDDEN_SIZE, batch_first=True)
        self.out = nn.Linear(_HIDDEN_SIZE, labels)


@dataclass(eq=False, slots=True)
class LMState:
    """The language model's state after some labels."""

    hidden: np.ndarray
    cell: np.ndarray
    word: str | None
    """The labels since the last space, as code points. None if no space has been seen."""
    logprobs: list[float]
    """Of each next label."""
    children: dict[int, "LMState"] = field(default_factory=dict)
    """A cache of the state after each next label."""


class LabelLM:
    """It runs in NumPy, whose calls cost a fraction of torch's."""

    def __init__(self, lstm: Lstm, words: Tensor, counts: Tensor, space: int) -> None:
        """`words` holds the labels of each word in the sorted lexicon, with a space after each."""
        self.lstm, self.words, self.counts, self.space = lstm, words, counts, space
        weights = {name: tensor.numpy() for name, tensor in lstm.state_dict().items()}
        self._input_gates = weights["embed.weight"] @ weights["lstm.weight_ih_l0"].T  # [labels, 4 * hidden]
        self._input_gates += weights["lstm.bias_ih_l0"] + weights["lstm.bias_hh_l0"]
        self._recurrent, self._out, self._bias = (
            weights[name] for name in ("lstm.weight_hh_l0", "out.weight", "out.bias")
        )
        self._lexicon = [w + chr(space) for w in "".join(map(chr, words.tolist())).split(chr(space))[:-1]]
        self._cumulative_counts = [*accumulate(counts.tolist(), initial=0)]

    def initial_state(self) -> LMState:
        return self._state(np.zeros(_HIDDEN_SIZE, np.float32), np.zeros(_HIDDEN_SIZE, np.float32), None)

    def step(self, state: LMState, label: int) -> LMState:
        if label not in state.children:
            # This uses einsum because BLAS would wake threads that then spin beside the model's.
            gates = np.einsum("gh,h->g", self._recurrent, state.hidden) + self._input_gates[label]
            input_gate, forget_gate, _, output_gate = (0.5 + 0.5 * np.tanh(gates / 2)).reshape(4, -1)
            cell = forget_gate * state.cell + input_gate * np.tanh(gates[2 * _HIDDEN_SIZE : 3 * _HIDDEN_SIZE])
            word = "" if label == self.space else None if state.word is None else state.word + chr(label)
            state.children[label] = self._state(output_gate * np.tanh(cell), cell, word)
        return state.children[label]

    def best_path(self, logprobs: np.ndarray, state: LMState, last_label: int, blank: int) -> list[int]:
        """A label for each frame of the acoustic `logprobs`, by a Viterbi beam search with shallow fusion."""
        beam: dict[tuple[LMState, int], tuple[float, tuple[int, ...]]] = {(state, last_label): (0.0, ())}
        for frame in logprobs:
            labels = np.flatnonzero(frame >= frame.max() - _PRUNE_MARGIN)
            extensions = []
            for label, logprob in zip(labels.tolist(), frame[labels].tolist(), strict=True):
                for (parent, previous), (score, path) in beam.items():
                    emits = label not in (blank, previous)
                    lm_score = _LM_WEIGHT * parent.logprobs[label] + _LABEL_BONUS if emits else 0.0
                    extensions.append((score + logprob + lm_score, (*path, label), parent, emits))
            extensions.sort(key=lambda extension: -extension[0])
            beam = {}
            for score, path, parent, emits in extensions:
                if len(beam) == _BEAM_SIZE or score < extensions[0][0] - _PRUNE_MARGIN:
                    break
                beam.setdefault((self.step(parent, path[-1]) if emits else parent, path[-1]), (score, path))
        return list(max(beam.values())[1])

    def _state(self, hidden: np.ndarray, cell: np.ndarray, word: str | None) -> LMState:
        logits = np.einsum("lh,h->l", self._out, hidden) + self._bias
        logprobs = logits - np.logaddexp.reduce(logits)
        if word and (counts := self._next_label_counts(word)).any():
            lexicon = np.log(counts + _SMOOTHING * np.exp(logprobs.astype(np.float64)))
            logits = (1 - _LEXICON_WEIGHT) * logprobs + _LEXICON_WEIGHT * lexicon
            logprobs = logits - np.logaddexp.reduce(logits)
        return LMState(hidden, cell, word, logprobs.tolist())

    def _next_label_counts(self, prefix: str) -> np.ndarray:
        """How often each label followed this start of a word in the training text."""
        words, counts = self._lexicon, np.zeros(len(self._bias))
        first = bisect_left(words, prefix)
        while first < len(words) and words[first].startswith(prefix):
            label = ord(words[first][len(prefix)])
            end = bisect_left(words, prefix + chr(label + 1), first)
            counts[label], first = self._cumulative_counts[end] - self._cumulative_counts[first], end
        return counts
