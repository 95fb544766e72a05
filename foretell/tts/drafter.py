"""The trained speech drafter: one recurrent MLP, which is EAGLE without attention or a KV cache.

From a hidden state and the token that followed it, the MLP predicts the next hidden state. The target's own
output head turns that into logits.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from foretell.api.errors import ModelError
from foretell.decoding.draft import ROOT, Draft, Verdict
from foretell.decoding.rules import Groups, Rejection, Rule
from foretell.kernels import Norm, Sampling, rng
from foretell.kernels.torch.recurrent_draft import RecurrentDrafter
from foretell.models.small_llama import EPS
from foretell.models.weights import SHIPPED_FOLDER, Weights
from foretell.tts.groups import load_groups
from foretell.tts.model import STOP, SpeechModel

KIND = "speech-drafter"
SHIPPED = SHIPPED_FOLDER / "speech-drafter-reports.safetensors"

# A counter that the verifier never uses, so that the drafter's random numbers are independent of its own.
_RNG_COUNTER = 2 * rng.AUX_COUNTER - 1
_ACCEPT_PROB = 0.7  # a placeholder: the rules fix the draft's length, so nothing reads it


def unit_embeddings(model: SpeechModel) -> Tensor:
    """The drafter's token inputs: the target's embeddings, scaled to a root mean square of 1."""
    embeddings = model.embeddings()
    return embeddings / embeddings.square().mean().sqrt()


class DraftModel:
    """A drafter's file, loaded: the network, and the acceptance rules by their names in `SpeakOptions`."""

    def __init__(self, weights: Weights, target: SpeechModel) -> None:
        self.target, backend, tensors = target, target.backend, weights.tensors
        try:
            self.thresholds: list[float] = weights.settings["thresholds"]
            self.depth: int = weights.settings["depth"]
            norm = Norm(torch.ones(target.decoder.config.hidden_size), None, EPS)
            self.network = RecurrentDrafter(
                embeddings=backend.place(unit_embeddings(target) @ tensors["token.weight"].T),
                state_proj=backend.linear(tensors["state.weight"], norm=norm),
                up_proj=backend.linear(tensors["up.weight"], None, norm, "swiglu"),
                down_proj=backend.linear(tensors["down.weight"]),
                codebooks=target.codebooks,
                stop_token=STOP,
            )
        except (KeyError, RuntimeError) as error:
            raise ModelError(f"the file does not hold a whole speech drafter: {error}") from error
        groups = Groups(load_groups(target, self.thresholds), self.depth)
        # The option's "exact" means the exact distribution, which is rejection sampling.
        self.rules: dict[str, Rule] = {"exact": Rejection(self.depth), "groups": groups}


class SpeechDrafter:
    """Samples a chain of tokens, with the distributions that rejection sampling and group acceptance need."""

    def __init__(self, model: DraftModel, sampling: Sampling) -> None:
        self._model, self._sampling = model, sampling
        self._hidden: Tensor | None = None

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        if self._hidden is None:
            return Draft()
        target, seed, last = self._model.target, self._sampling.seed, tokens[-1]
        keys = [rng.random_bits(rng.position_key(seed, len(tokens) + i), _RNG_COUNTER) for i in range(limit)]
        chain, probs = target.backend.draw_chain(
            self._model.network, self._hidden, last, target.next_codebook(last), self._sampling, keys
        )
        draft = Draft.chain(chain, [_ACCEPT_PROB] * len(chain))
        draft.distributions = dict(enumerate(probs[: len(chain)], ROOT))
        return draft

    def observe(self, verdict: Verdict) -> None:
        row = verdict.path[-1]
        self._hidden = verdict.hidden[row : row + 1, :-1]  # without the codebook's column
