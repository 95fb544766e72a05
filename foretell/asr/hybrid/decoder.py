"""A trained fast decoder, ready to run: the encoder's output in, a lattice of candidate tokens out."""

from enum import IntEnum
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import layer_norm, pad

from foretell.api.errors import ModelError
from foretell.asr.hybrid.network import Network, downsample, find_onsets, layer_shapes
from foretell.asr.whisper.tokenizer import WhisperTokenizer
from foretell.kernels import Backend, Norm
from foretell.models.checkpoint import Checkpoint
from foretell.models.weights import SHIPPED_FOLDER, Weights
from foretell.models.whisper import load_lm_head

KIND = "hybrid"
SHIPPED = SHIPPED_FOLDER / "hybrid-whisper-base.safetensors"

_TOP_K, _BLOCK = 6, 64
_MIN_PROB = 0.03

Candidates = list[tuple[int, float]]
"""Tokens and their probabilities. The rest of the probability is for none of them."""


class TokenRole(IntEnum):
    """The kinds of token, in the order in which they may follow one another."""

    SPOKEN = 0
    """A word or a piece of one, which has audio of its own."""
    JOINED = 1
    """A token that starts with a hyphen or an apostrophe."""
    MARK = 2
    """Punctuation within a sentence."""
    STOP = 3
    """Punctuation that ends a sentence."""


class TokenRoles:
    """Cached facts about Whisper's tokens: each one's role, its form in the other case, and its letters."""

    def __init__(self, tokenizer: WhisperTokenizer) -> None:
        self._tokenizer = tokenizer
        self.eot = tokenizer.eot
        self.role, self.recased = cache(self._role), cache(self._recased)
        self.letters = cache(lambda token: self.text(token).lower())

    def text(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="replace")

    def _role(self, token: int) -> TokenRole:
        first = self.text(token)[:1]
        if first in (".", "?", "!"):
            return TokenRole.STOP
        if first in (",", ":", ";"):
            return TokenRole.MARK
        return TokenRole.JOINED if first in ("'", "-") else TokenRole.SPOKEN

    def _recased(self, token: int, upper: bool) -> int:
        """A word's first token with its first letter in this case, if there is such a token."""
        text = self.text(token)
        other = self._tokenizer.encode((text[:2].upper() if upper else text[:2].lower()) + text[2:])
        return other[0] if len(other) == 1 and text.startswith(" ") else token


class Slot(NamedTuple):
    """One position of the lattice: candidates for a spoken token, and for the unspoken ones after it."""

    presence: float
    """The probability that there is a token here at all."""
    spoken: Candidates
    joined: Candidates
    marks: Candidates


class FastDecoder:
    def __init__(self, weights: Weights, checkpoint: Checkpoint, backend: Backend, roles: TokenRoles) -> None:
        self.roles = roles
        (embeddings, norm), tensors = load_lm_head(checkpoint), weights.tensors
        try:
            self.languages = frozenset(weights.settings["languages"])
            self._joined, self._marks = tensors["joined"].tolist(), tensors["marks"].tolist()
            padding = -len(tensors["spoken"]) % (_BLOCK * _TOP_K)
            self._spoken = pad(tensors["spoken"].long(), (0, padding)).numpy()
            bias = pad(tensors["bias"], (0, padding), value=-1e4)
            self._head = backend.linear(embeddings[self._spoken] * norm.weight, bias)
            shapes = layer_shapes(embeddings.shape[1], len(self._joined), len(self._marks))
            layers = {
                name: backend.linear(
                    tensors[f"layers.{name}.weight"].view(shape.outputs, shape.inputs),
                    tensors[f"layers.{name}.bias"],
                    Norm(torch.ones(shape.inputs), torch.zeros(shape.inputs), 1e-5) if shape.norm else None,
                    "gelu" if shape.gelu else None,
                )
                for name, shape in shapes.items()
            }
            self._network = Network(layers, backend.place(tensors["places"]), len(self._joined))
        except (KeyError, IndexError, RuntimeError) as error:
            raise ModelError(f"the hybrid drafter's file does not hold its whole network: {error}") from error

    def decode(self, encoded: Tensor) -> list[Slot]:
        """`encoded` is [positions, width]: the encoder's output for the audio, without the padding."""
        frames = downsample(layer_norm(encoded, encoded.shape[1:]))
        scores = self._network.score_frames(frames)
        outputs = self._network.predict_slots(frames, scores, find_onsets(scores[:, 0]))
        presence = outputs.presence.sigmoid()
        kept = (presence > _MIN_PROB).nonzero()[:, 0]
        if not len(kept):
            return []
        unspoken = (
            [_candidates(tokens, row[1:]) for row in logits[kept].softmax(1).tolist()]
            for tokens, logits in ((self._joined, outputs.joined), (self._marks, outputs.marks))
        )
        return [*map(Slot, presence[kept].tolist(), self._top_k(outputs.embeddings[kept]), *unspoken)]

    def _top_k(self, embeddings: Tensor) -> list[Candidates]:
        """An approximate top-k: the best token in each of the best blocks, with a softmax over only those."""
        logits = self._head(embeddings).float().cpu().numpy()
        blocks = logits.reshape(len(logits), _BLOCK, -1)  # strided, as the likely tokens are neighbours
        rows = np.arange(len(logits))[:, None]
        chosen = np.argsort(-blocks.max(1), axis=1)[:, :_TOP_K]
        inside = blocks[rows, :, chosen].argmax(2)
        values = blocks[rows, inside, chosen]
        probs = np.exp(values - values[:, :1])
        probs /= probs.sum(1, keepdims=True)
        return [*map(_candidates, self._spoken[inside * blocks.shape[2] + chosen].tolist(), probs.tolist())]


def _candidates(tokens: list[int], probs: list[float]) -> Candidates:
    return [(token, prob) for token, prob in zip(tokens, probs, strict=True) if prob > _MIN_PROB]
