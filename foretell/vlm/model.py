"""A vision-language checkpoint: its family's vision encoder and chat template, on the shared decoder."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foretell.api.errors import ModelError
from foretell.decoding.generation import Prefill
from foretell.decoding.jobs import Decode, Job
from foretell.decoding.loop import DecodeLoop
from foretell.decoding.sizing import FLAT_COST
from foretell.kernels import Backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.llama import Llama, LlamaState
from foretell.vlm.calibration import CONVERSATION
from foretell.vlm.family import Family, Prompt, Turn
from foretell.vlm.idefics3 import Idefics3

FAMILIES: dict[str, Callable[[Checkpoint, Backend], Family]] = {"idefics3": Idefics3, "smolvlm": Idefics3}
"""By `model_type`."""

QUERY_TOKENS = 4
"""The last tokens of a prefill. Their attention tells the drafter which visual tokens matter."""


class PrefillOutput(NamedTuple):
    features: Tensor
    """[prefilled tokens, layers, width]: the outputs of the decoder layers that the drafter reads."""
    attention: Tensor
    """[all cached tokens]: how much the last `QUERY_TOKENS` attend to each, in the last layer."""


class VisionLanguageModel:
    def __init__(self, checkpoint: Checkpoint, backend: Backend, kv_rows: int) -> None:
        model_type = checkpoint.config.get("model_type")
        if model_type not in FAMILIES:
            raise ModelError(
                f"{checkpoint.name} is not a vision-language model that Foretell runs: its model_type is "
                f"{model_type!r}, and supported are {', '.join(FAMILIES)}"
            )
        try:
            self.family = FAMILIES[model_type](checkpoint, backend)
        except KeyError as error:
            raise ModelError(f"the configuration of {checkpoint.name} lacks {error}") from error
        self.checkpoint, self.backend = checkpoint, backend
        self.tokenizer = checkpoint.tokenizer(split_special_tokens=True)
        self.decoder = Llama(checkpoint, backend, kv_rows, calibration=self.tokenize(CONVERSATION).tokens)
        layers = self.decoder.config.num_layers
        self.decoder.aux_layers = sorted({(layers - 1) // 2, (layers - 1) * 3 // 4, layers - 1})
        self.loop = DecodeLoop(self.decoder, FLAT_COST)

    def tokenize(self, turns: Sequence[Turn]) -> Prompt:
        return Prompt.tokenize(turns, self.family, self.tokenizer)

    def prefill(self, state: LlamaState, prompt: Prompt) -> Job[PrefillOutput]:
        """Cache all of the prompt but its last token, which is the root of the first draft."""
        state.embeddings.update(prompt.embeddings)
        prefill = Prefill(state, prompt.tokens[:-1], QUERY_TOKENS)
        yield Decode(self.loop, prefill)
        attention = self.decoder.mean_attention(state.cache, torch.cat(prefill.queries))
        return PrefillOutput(torch.cat(prefill.features), attention)


def reusable_rows(prompt: Prompt, keys: Sequence[Hashable]) -> int:
    """How many rows of a KV cache that holds `keys` may stand for the start of `prompt`.

    Part of a message never does, or a client could find another's words by trying one token at a time.
    """
    mismatches = (row for row, (a, b) in enumerate(zip(prompt.keys, keys, strict=False)) if a != b)
    shared = next(mismatches, min(len(prompt.keys), len(keys)))
    rows = shared if shared == len(keys) else max(row for row in prompt.boundaries if row <= shared)
    return max(min(rows, len(prompt.keys) - 1 - QUERY_TOKENS), 0)  # `prefill` must compute those queries
