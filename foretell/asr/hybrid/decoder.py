"""A trained fast decoder, ready to run: the encoder's output in, a lattice of tokens out."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import layer_norm, pad

from foretell.api.errors import ModelError
from foretell.asr.hybrid.network import Network, find_onsets, layer_shapes, to_steps
from foretell.asr.hybrid.spelling import Spelling
from foretell.kernels import Backend, Norm
from foretell.models.checkpoint import Checkpoint
from foretell.models.weights import SHIPPED_FOLDER, Weights
from foretell.models.whisper import load_lm_head

KIND = "hybrid"
SHIPPED = SHIPPED_FOLDER / "hybrid-whisper-base.safetensors"

_GUESSES, _BLOCK = 6, 64
_UNLIKELY = 0.03

Guesses = list[tuple[int, float]]
"""Tokens and their probabilities. What is left of the probability is for none of them."""


class Slot(NamedTuple):
    """A spoken token, and the silent ones after it."""

    real: float
    """The probability that there is a token here at all."""
    spoken: Guesses
    joined: Guesses
    marks: Guesses


class FastDecoder:
    def __init__(
        self, weights: Weights, checkpoint: Checkpoint, backend: Backend, spelling: Spelling
    ) -> None:
        self.spelling = spelling
        (embeddings, norm), tensors = load_lm_head(checkpoint), weights.tensors
        try:
            self.languages = frozenset(weights.settings["languages"])
            self._joined, self._marks = tensors["joined"].tolist(), tensors["marks"].tolist()
            missing = -len(tensors["spoken"]) % (_BLOCK * _GUESSES)
            self._spoken = pad(tensors["spoken"].long(), (0, missing)).numpy()
            bias = pad(tensors["bias"], (0, missing), value=-1e4)
            self._head = backend.linear(embeddings[self._spoken] * norm.weight, bias)
            layers = {
                name: backend.linear(
                    tensors[f"layers.{name}.weight"].view(shape.outputs, shape.inputs),
                    tensors[f"layers.{name}.bias"],
                    Norm(torch.ones(shape.inputs), torch.zeros(shape.inputs), 1e-5) if shape.norm else None,
                    "gelu" if shape.gelu else None,
                )
                for name, shape in layer_shapes(
                    embeddings.shape[1], len(self._joined), len(self._marks)
                ).items()
            }
            self._network = Network(layers, backend.place(tensors["places"]), len(self._joined))
        except (KeyError, IndexError, RuntimeError) as error:
            raise ModelError(f"the hybrid drafter's file does not hold its whole network: {error}") from error

    def read(self, encoded: Tensor) -> list[Slot]:
        """`encoded` is the encoder's output for the audio alone, without the padding."""
        steps = to_steps(layer_norm(encoded, encoded.shape[1:]))
        scores = self._network.scan(steps)
        names = self._network.name(steps, scores, find_onsets(scores[:, 0]))
        real = names.real.sigmoid()
        kept = (real > _UNLIKELY).nonzero()[:, 0]
        if not len(kept):
            return []
        silent = (
            [_likely(tokens, row[1:]) for row in logits[kept].softmax(1).tolist()]
            for tokens, logits in ((self._joined, names.joined), (self._marks, names.marks))
        )
        return [*map(Slot, real[kept].tolist(), self._best(names.vectors[kept]), *silent)]

    def _best(self, vectors: Tensor) -> list[Guesses]:
        """Probabilities among the best tokens of the best blocks, which saves a softmax over them all."""
        logits = self._head(vectors).float().cpu().numpy()
        blocks = logits.reshape(len(logits), _BLOCK, -1)  # strided, as the likely tokens are neighbours
        rows = np.arange(len(logits))[:, None]
        chosen = np.argsort(-blocks.max(1), axis=1)[:, :_GUESSES]
        inside = blocks[rows, :, chosen].argmax(2)
        values = blocks[rows, inside, chosen]
        chances = np.exp(values - values[:, :1])
        chances /= chances.sum(1, keepdims=True)
        return [*map(_likely, self._spoken[inside * blocks.shape[2] + chosen].tolist(), chances.tolist())]


def _likely(tokens: list[int], chances: list[float]) -> Guesses:
    return [guess for guess in zip(tokens, chances, strict=True) if guess[1] > _UNLIKELY]
