"""Which drafter and acceptance rule a phrase gets."""

from foretell.api.errors import OptionError
from foretell.api.speak import SpeakOptions
from foretell.decoding.draft import Drafter
from foretell.decoding.drafters.recycling import RecyclingDrafter
from foretell.decoding.rules import Exact, Groups, Rejection, Rule
from foretell.kernels import Sampling
from foretell.models.weights import Weights
from foretell.tts.drafter.network import KIND, Network, SpeechDrafter
from foretell.tts.groups import load_groups
from foretell.tts.model import SpeechModel


class Drafts:
    def __init__(self, model: SpeechModel, weights: Weights | None) -> None:
        self.name = "model-free, since no trained drafter fits" if weights is None else KIND
        self.network = network = None if weights is None else Network(weights, model)
        self.rules: dict[str, Rule] = {}
        if network is not None:
            groups = Groups(load_groups(model, network.thresholds), network.depth)
            self.rules = {"exact": Rejection(network.depth), "groups": groups}

    def check(self, options: SpeakOptions) -> None:
        if options.accept == "groups" and self.network is None:
            raise OptionError(
                "accept 'groups' needs a trained drafter, and none fits this model; "
                f"`foretell train {KIND}` makes one and calibrates its groups"
            )

    def choose(self, options: SpeakOptions, sampling: Sampling) -> tuple[Drafter | None, Rule]:
        if options.draft == "none":
            return None, Exact()
        if self.network is None:
            return RecyclingDrafter(), Exact()
        return SpeechDrafter(self.network, sampling), self.rules[options.accept or "groups"]
