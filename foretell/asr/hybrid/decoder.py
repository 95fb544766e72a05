"""A trained fast decoder, ready to run: the encoder's output in, a lattice of words out."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from foretell.api.errors import ModelError
from foretell.asr.hybrid.network import Network, layer_shapes, to_steps
from foretell.asr.hybrid.spelling import Spelling
from foretell.kernels import Backend, Linear, Norm
from foretell.models.checkpoint import Checkpoint
from foretell.models.whisper.decoder import read_head
from foretell.training.weights import Weights

KIND = "hybrid"
SHIPPED = Path(__file__).with_name("whisper-base.safetensors")

_ONSET = 0.25  # the least probability of a peak that starts a word
_SURE_ONSET = 0.65
_FIRSTS, _SECONDS, _BLOCK = 4, 2, 64

Guesses = list[tuple[int, float]]
"""Tokens and their probabilities."""


class Slot(NamedTuple):
    """One word."""

    real: float
    """The probability that there is a word here at all."""
    firsts: Guesses
    more: float
    """The probability of a second token."""
    seconds: Guesses
    marks: Guesses
    """Punctuation after the word. What is left of the probability is for none."""


@dataclass(frozen=True)
class _Head:
    tokens: np.ndarray
    logits: Linear

    def best(self, vectors: Tensor, count: int) -> list[Guesses]:
        """Probabilities among the best tokens of the best blocks, which saves a softmax over them all."""
        logits = self.logits(vectors).float().cpu().numpy()
        blocks = logits.reshape(len(logits), _BLOCK, -1)  # strided, as the likely tokens are neighbours
        rows = np.arange(len(logits))[:, None]
        chosen = np.argsort(-blocks.max(1), axis=1)[:, : 2 * count]
        inside = blocks[rows, :, chosen].argmax(2)
        values = blocks[rows, inside, chosen]
        chances = np.exp(values - values[:, :1])
        chances /= chances.sum(1, keepdims=True)
        tokens = self.tokens[(inside * blocks.shape[2] + chosen)[:, :count]]
        return [[*zip(t, c, strict=False)] for t, c in zip(tokens.tolist(), chances.tolist(), strict=True)]


class FastDecoder:
    def __init__(
        self, weights: Weights, checkpoint: Checkpoint, backend: Backend, spelling: Spelling
    ) -> None:
        self.spelling = spelling
        embeddings, norm = read_head(checkpoint)
        tensors = weights.tensors

        def head(name: str) -> _Head:
            missing = -len(tensors[name]) % _BLOCK
            tokens = torch.nn.functional.pad(tensors[name].long(), (0, missing))
            bias = torch.nn.functional.pad(tensors[f"{name}_bias"], (0, missing), value=-1e4)
            return _Head(tokens.numpy(), backend.linear(embeddings[tokens] * norm.weight, bias))

        try:
            self.languages = frozenset(weights.settings["languages"])
            self._marks: list[int] = tensors["marks"].tolist()
            self._firsts, self._seconds = head("firsts"), head("seconds")
            layers = {
                name: backend.linear(
                    tensors[f"layers.{name}.weight"].view(shape.outputs, shape.inputs),
                    tensors[f"layers.{name}.bias"],
                    Norm(torch.ones(shape.inputs), torch.zeros(shape.inputs), 1e-5) if shape.norm else None,
                    "gelu" if shape.gelu else None,
                )
                for name, shape in layer_shapes(embeddings.shape[1], len(self._marks)).items()
            }
            self._network = Network(layers, backend.place(tensors["places"]))
        except (KeyError, IndexError, RuntimeError) as error:
            raise ModelError(f"the hybrid drafter's file does not hold its whole network: {error}") from error

    def read(self, encoded: Tensor) -> list[Slot]:
        """`encoded` is the encoder's output for the audio alone, without the padding."""
        steps = to_steps(layer_norm(encoded, encoded.shape[1:]))
        if not len(steps):
            return []
        scores = self._network.scan(steps)
        chance = np.pad(scores[:, 0].float().sigmoid().cpu().numpy(), 1)
        chance[1:3] = 1, 0  # Whisper's alignment starts the first word with the audio
        middle = chance[1:-1]
        onsets = np.flatnonzero((middle > chance[:-2]) & (middle >= chance[2:]) & (middle > _ONSET))
        edges = torch.from_numpy(np.append(onsets, len(steps))).to(steps.device)
        words = self._network.name(steps, scores, edges[:-1], edges[1:])
        columns = (
            np.minimum(middle[onsets] / _SURE_ONSET, 0.98).tolist(),
            self._firsts.best(words.first, _FIRSTS),
            words.more.sigmoid().tolist(),
            self._seconds.best(words.second, _SECONDS),
            [
                [(mark, p) for mark, p in zip(self._marks, row[1:], strict=True) if p > 0.02]
                for row in words.marks.softmax(1).tolist()
            ],
        )
        return [Slot(*fields) for fields in zip(*columns, strict=True)]
