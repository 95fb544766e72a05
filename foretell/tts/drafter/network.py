"""The drafter's weights, and its draws.

From a hidden state and the token that followed it, it guesses the next hidden state, which the model's own
head turns into logits. So it is EAGLE without attention or a cache.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from foretell.api.errors import ModelError
from foretell.decoding.draft import ROOT, Draft, Verdict
from foretell.kernels import Norm, Sampling, rng
from foretell.kernels.torch.recurrent_draft import RecurrentDrafter
from foretell.models.small_llama import EPS
from foretell.models.weights import SHIPPED_FOLDER, Weights
from foretell.tts.model import STOP, SpeechModel

KIND = "speech-drafter"
SHIPPED = SHIPPED_FOLDER / "speech-drafter-reports.safetensors"

# A counter that the verifier never uses, so that the drafter's random numbers are independent of its own.
_STREAM = 2 * rng.AUX_COUNTER - 1
_ODDS = 0.7  # unused by a draft of fixed size


def standard(embeddings: Tensor) -> Tensor:
    return embeddings / embeddings.square().mean().sqrt()


class Network:
    def __init__(self, weights: Weights, model: SpeechModel) -> None:
        self.model, backend, tensors = model, model.backend, weights.tensors
        try:
            self.thresholds: list[float] = weights.settings["thresholds"]
            self.depth: int = weights.settings["depth"]
            norm = Norm(torch.ones(model.decoder.config.hidden_size), None, EPS)
            self.recurrence = RecurrentDrafter(
                embeddings=backend.place(standard(model.embeddings()) @ tensors["token.weight"].T),
                state_proj=backend.linear(tensors["state.weight"], norm=norm),
                up_proj=backend.linear(tensors["up.weight"], None, norm, "swiglu"),
                down_proj=backend.linear(tensors["down.weight"]),
                codebooks=model.slots,
                stop_token=STOP,
            )
        except (KeyError, RuntimeError) as error:
            raise ModelError(f"the file does not hold a whole speech drafter: {error}") from error


class SpeechDrafter:
    """Draws a chain, with the distributions that rejection sampling and group acceptance need."""

    def __init__(self, network: Network, sampling: Sampling) -> None:
        self._network, self._sampling = network, sampling
        self._hidden: Tensor | None = None

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        if self._hidden is None:
            return Draft()
        model, sampling, last = self._network.model, self._sampling, tokens[-1]
        keys = [
            rng.random_bits(rng.position_key(sampling.seed, len(tokens) + n), _STREAM) for n in range(limit)
        ]
        drawn, q = model.backend.draw_chain(
            self._network.recurrence, self._hidden, last, model.slot_after(last), sampling, keys
        )
        draft = Draft.chain(drawn, [_ODDS] * len(drawn))
        draft.distributions = dict(zip(range(ROOT, ROOT + len(drawn)), q.unbind(), strict=False))
        return draft

    def observe(self, verdict: Verdict) -> None:
        row = verdict.path[-1]
        self._hidden = verdict.hidden[row : row + 1, :-1]
