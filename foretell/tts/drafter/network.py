"""The drafter's weights, and its draws.

From a hidden state and the token that followed it, it guesses the next hidden state, which the model's own
head turns into logits. So it is EAGLE without attention or a cache.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from foretell.api.errors import ModelError
from foretell.decoding.draft import ROOT, Draft, Verdict
from foretell.kernels import Norm, Sampling, noise
from foretell.training.decoder import EPS
from foretell.training.weights import Weights
from foretell.tts.model import STOP, SpeechModel

KIND = "speech-drafter"
SHIPPED = Path(__file__).with_name("reports.safetensors")

_STREAM = 2 * noise.SPARE - 1  # a counter that the verifier never uses, so the draws are independent of its
_ODDS = 0.7  # unused by a draft of fixed size


def standard(embeddings: Tensor) -> Tensor:
    return embeddings / embeddings.square().mean().sqrt()


class Network:
    def __init__(self, weights: Weights, model: SpeechModel) -> None:
        self.model, backend, tensors = model, model.backend, weights.tensors
        try:
            self.thresholds: list[float] = weights.settings["thresholds"]
            self.depth: int = weights.settings["depth"]
            norm = Norm(torch.ones(model.decoder.config.width), None, EPS)
            self._tokens = backend.place(standard(model.embeddings()) @ tensors["token.weight"].T)
            self._state = backend.linear(tensors["state.weight"], norm=norm)
            self._up = backend.linear(tensors["up.weight"], None, norm, "swiglu")
            self._down = backend.linear(tensors["down.weight"])
        except (KeyError, RuntimeError) as error:
            raise ModelError(f"the file does not hold a whole speech drafter: {error}") from error

    def step(self, hidden: Tensor, token: int) -> Tensor:
        x = self._state(hidden, self._tokens[token : token + 1])
        return self._down(self._up(x), x)


class SpeechDrafter:
    """Draws a chain, with the distributions that rejection sampling and group acceptance need."""

    def __init__(self, network: Network, sampling: Sampling) -> None:
        self._network, self._sampling = network, sampling
        self._hidden: Tensor | None = None

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        draft, node, hidden, token = Draft(), ROOT, self._hidden, tokens[-1]
        model = self._network.model
        while hidden is not None and token != STOP and len(draft) < limit:
            hidden, slot = self._network.step(hidden, token), model.slot_after(token)
            key = noise.bits(noise.key(self._sampling.seed, len(tokens) + len(draft)), _STREAM)
            code, q = model.backend.draw(model.decoder.heads[slot](hidden), self._sampling, key)
            legal = model.legal[slot]
            draft.distributions[node] = pad(q, (legal.start, model.vocabulary - legal.stop))
            node = draft.add(token := legal[code], node, _ODDS)
        return draft

    def observe(self, verdict: Verdict) -> None:
        row = verdict.path[-1]
        self._hidden = verdict.hidden[row : row + 1, :-1]
