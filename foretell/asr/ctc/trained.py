"""The file from `foretell train label-context`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from foretell.api.errors import ModelError
from foretell.asr.ctc.alphabet import Alphabet
from foretell.asr.ctc.head import LabelContext
from foretell.asr.ctc.language import LanguageModel, Lstm
from foretell.models.wav2vec2 import Adapters, BlockConfig, Wav2Vec2
from foretell.models.weights import SHIPPED_FOLDER, Weights

KIND = "label-context"
SHIPPED = SHIPPED_FOLDER / "label-context-wav2vec2-base-960h.safetensors"


@dataclass(frozen=True)
class Trained:
    blocks: BlockConfig
    company: Tensor
    adapters: Adapters
    head: LabelContext

    def tensors(self) -> dict[str, Tensor]:
        """As matrices, so that each vector gets its own scale."""
        acoustic = {"company": self.company, **self.adapters._asdict()}
        language = self.head.language
        return {
            **{name: tensor.flatten(0, -2) for name, tensor in acoustic.items()},
            **self.head.state_dict(prefix="head."),
            **language.lstm.state_dict(prefix="lstm."),
            "words": language.words,
            "counts": language.counts,
        }

    @classmethod
    def load(cls, weights: Weights, model: Wav2Vec2, alphabet: Alphabet) -> "Trained":
        config, backend, tensors = model.config, model.backend, weights.tensors
        lstm = Lstm(model.vocab_size)
        try:
            lstm.load_state_dict({name: tensors[f"lstm.{name}"] for name in lstm.state_dict()})
            language = LanguageModel(lstm, tensors["words"], tensors["counts"], alphabet.space)
            head = LabelContext(language, config.hidden_size, alphabet.blank)
            head.load_state_dict({name: tensors[f"head.{name}"] for name in head.state_dict()})
            company = torch.unflatten(tensors["company"], 0, (config.num_layers, 2, config.num_heads, -1))
            adapters = (
                backend.place(torch.unflatten(tensors[name], 0, (config.num_layers, -1)))
                for name in Adapters._fields
            )
            return cls(
                BlockConfig(**weights.settings),
                company.to(backend.device, backend.cache_dtype),
                Adapters(*adapters),
                head.eval().requires_grad_(False),
            )
        except (KeyError, RuntimeError, TypeError) as error:
            raise ModelError(f"the label-context file does not hold its whole network: {error}") from error
