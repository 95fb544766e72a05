"""LAIL's loss (arXiv:2506.22846): a frozen language model must predict the transcript from inner features.

There connectors read several layers of an encoder that is being trained. Here the acoustic model is frozen,
so one connector reads the label-context head's own last layer. Nothing of it is used after training.
"""

import torch
from torch import Tensor, nn

from foretell.api.errors import ModelError
from foretell.models.checkpoint import Checkpoint

WEIGHT = 0.3

_HALVINGS = 5
_MOST_TOKENS = 64


class Lail(nn.Module):
    def __init__(self, name: str, width: int) -> None:
        super().__init__()
        try:
            from transformers import AutoModelForCausalLM  # our own forward pass has no gradients
        except ImportError as error:
            raise ModelError("LAIL's loss needs transformers: pip install transformers") from error
        checkpoint = Checkpoint(name)
        self._tokenizer = checkpoint.tokenizer()
        try:
            model = AutoModelForCausalLM.from_pretrained(
                checkpoint.folder, dtype=torch.float32, use_safetensors=True
            )
        except (OSError, ValueError) as error:
            raise ModelError(f"{name} is not a causal language model: {error}") from error
        self._frozen = (model.requires_grad_(False),)  # in a tuple, so that it is not trained or saved
        stages = [part for _ in range(_HALVINGS) for part in (nn.Conv1d(width, width, 3, 2, 1), nn.GELU())]
        self.connector = nn.Sequential(*stages, nn.Conv1d(width, model.config.hidden_size, 1))

    def forward(self, features: Tensor, text: str) -> Tensor:
        """The loss for each token of `text`, from [frames, width]."""
        (model,) = self._frozen
        tokens = torch.tensor(self._tokenizer.encode(text, add_special_tokens=False).ids[:_MOST_TOKENS])
        inputs = torch.cat([self.connector(features.T).T, model.get_input_embeddings()(tokens[:-1])])
        logits = model(inputs_embeds=inputs[None], logits_to_keep=len(tokens), use_cache=False).logits[0]
        return nn.functional.cross_entropy(logits, tokens)
