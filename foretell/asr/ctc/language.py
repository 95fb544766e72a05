"""The label-context head's language model: an LSTM over labels, sharpened by a list of words."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

_STATE = 256
_LIST_SHARE = 0.6  # of a geometric mean with the LSTM
_UNLISTED = 1.0  # the count that the LSTM adds to the list's, so that a new word can be spelled
_WEIGHT, _LABEL_BONUS = 0.33, 0.65  # beside the acoustic model's log-probabilities
_PATHS, _MARGIN = 6, 5.0


class Lstm(nn.Module):
    def __init__(self, labels: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(labels, 32)
        self.lstm = nn.LSTM(32, _STATE, batch_first=True)
        self.out = nn.Linear(_STATE, labels)

    def loss(self, pieces: Tensor) -> Tensor:
        """Of [pieces, labels]. They start anywhere, so the zero state comes to mean that nothing is known."""
        outputs = functional.pad(self.lstm(self.embed(pieces[:, :-1]))[0], (0, 0, 1, 0))
        return functional.cross_entropy(self.out(functional.dropout(outputs, 0.1)).mT, pieces)


def list_words(texts: Iterable[Sequence[int]], space: int) -> tuple[Tensor, Tensor]:
    """The labels of every word, in order and with a space after each, and how often each word came."""
    counts = Counter(word for text in texts for word in "".join(map(chr, text)).split(chr(space)) if word)
    words = sorted(word + chr(space) for word in counts)
    return (
        torch.tensor([*map(ord, "".join(words))], dtype=torch.int32),
        torch.tensor([counts[word[:-1]] for word in words], dtype=torch.int32),
    )


@dataclass(eq=False, slots=True)
class Context:
    """Some labels, as the language model remembers them."""

    hidden: np.ndarray
    cell: np.ndarray
    word: str | None
    """The labels since the last space, as code points, if that space is known."""
    expected: list[float]
    """The log-probability of each next label."""
    after: dict[int, "Context"] = field(default_factory=dict)


class LanguageModel:
    """It steps in numpy, whose calls cost a fraction of torch's."""

    def __init__(self, lstm: Lstm, words: Tensor, counts: Tensor, space: int) -> None:
        self.lstm, self.words, self.counts, self.space = lstm, words, counts, space
        weights = {name: tensor.numpy() for name, tensor in lstm.state_dict().items()}
        self._inputs = weights["embed.weight"] @ weights["lstm.weight_ih_l0"].T
        self._inputs += weights["lstm.bias_ih_l0"] + weights["lstm.bias_hh_l0"]
        self._recurrent, self._out, self._bias = (
            weights[name] for name in ("lstm.weight_hh_l0", "out.weight", "out.bias")
        )
        self._words = [word + chr(space) for word in "".join(map(chr, words.tolist())).split(chr(space))[:-1]]
        self._before = [*accumulate(counts.tolist(), initial=0)]

    def unknown(self) -> Context:
        return self._context(np.zeros(_STATE, np.float32), np.zeros(_STATE, np.float32), None)

    def read(self, context: Context, label: int) -> Context:
        if label not in context.after:
            # einsum, as BLAS would wake threads that then spin beside the model's.
            gates = np.einsum("gh,h->g", self._recurrent, context.hidden) + self._inputs[label]
            enter, keep, _, leave = (0.5 + 0.5 * np.tanh(gates / 2)).reshape(4, _STATE)
            cell = keep * context.cell + enter * np.tanh(gates[2 * _STATE : 3 * _STATE])
            word = "" if label == self.space else None if context.word is None else context.word + chr(label)
            context.after[label] = self._context(leave * np.tanh(cell), cell, word)
        return context.after[label]

    def likeliest_path(self, heard: np.ndarray, context: Context, last: int, blank: int) -> list[int]:
        """A label for each frame of `heard`, by both models. `last` is that of the frame before."""
        paths: dict[tuple[Context, int], tuple[float, tuple[int, ...]]] = {(context, last): (0.0, ())}
        for frame in heard:
            labels = np.flatnonzero(frame >= frame.max() - _MARGIN)
            steps = []
            for label, logprob in zip(labels.tolist(), frame[labels].tolist(), strict=True):
                for (known, before), (score, path) in paths.items():
                    new = label not in (blank, before)
                    bonus = _WEIGHT * known.expected[label] + _LABEL_BONUS if new else 0.0
                    steps.append((score + logprob + bonus, (*path, label), known, new))
            steps.sort(key=lambda step: -step[0])
            paths = {}
            for score, path, known, new in steps:
                if len(paths) == _PATHS or score < steps[0][0] - _MARGIN:
                    break
                paths.setdefault((self.read(known, path[-1]) if new else known, path[-1]), (score, path))
        return list(max(paths.values())[1])

    def _context(self, hidden: np.ndarray, cell: np.ndarray, word: str | None) -> Context:
        logits = np.einsum("lh,h->l", self._out, hidden) + self._bias
        logprobs = logits - np.logaddexp.reduce(logits)
        if word and (counts := self._following(word)).any():
            listed = np.log(counts + _UNLISTED * np.exp(logprobs.astype(np.float64)))
            logits = (1 - _LIST_SHARE) * logprobs + _LIST_SHARE * listed
            logprobs = logits - np.logaddexp.reduce(logits)
        return Context(hidden, cell, word, logprobs.tolist())

    def _following(self, start: str) -> np.ndarray:
        """How often each label came after this start of a word."""
        words, counts = self._words, np.zeros(len(self._bias))
        first = bisect_left(words, start)
        while first < len(words) and words[first].startswith(start):
            label = ord(words[first][len(start)])
            end = bisect_left(words, start + chr(label + 1), first)
            counts[label], first = self._before[end] - self._before[first], end
        return counts
