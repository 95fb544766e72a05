"""A vision-language checkpoint: its family's vision side on the shared decoder."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foretell.api.errors import ModelError
from foretell.decoding.engine import Decode, Job
from foretell.decoding.generation import Prefill
from foretell.decoding.loop import DecodeLoop
from foretell.decoding.sizing import FLAT_COST
from foretell.kernels import Backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.llama import Llama, LlamaState
from foretell.vlm.family import Family, Turn
from foretell.vlm.idefics3 import Idefics3
from foretell.vlm.prompt import Prompt

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"

FAMILIES: dict[str, Callable[[Checkpoint, Backend], Family]] = {"idefics3": Idefics3, "smolvlm": Idefics3}
"""By `model_type`."""

ASKING = 4
"""The prompt's last rows before its final token. Their attention says which visual tokens matter."""


class Reading(NamedTuple):
    features: Tensor
    """[rows, taps, width], for the rows that were read."""
    attention: Tensor
    """[all rows]: how much the `ASKING` rows attend to each, in the last block."""


class VisionLanguageModel:
    def __init__(self, checkpoint: Checkpoint, backend: Backend, kv_rows: int) -> None:
        kind = checkpoint.config.get("model_type")
        if kind not in FAMILIES:
            raise ModelError(
                f"{checkpoint.name} is not a vision-language model that Foretell runs: its model_type is "
                f"{kind!r}, and supported are {', '.join(FAMILIES)}"
            )
        try:
            self.family = FAMILIES[kind](checkpoint, backend)
        except KeyError as error:
            raise ModelError(f"the configuration of {checkpoint.name} lacks {error}") from error
        self.checkpoint, self.backend = checkpoint, backend
        self.decoder = Llama(checkpoint, backend, kv_rows)
        layers = self.decoder.config.num_layers
        self.decoder.aux_layers = sorted({(layers - 1) // 2, (layers - 1) * 3 // 4, layers - 1})
        self.loop = DecodeLoop(self.decoder, FLAT_COST)
        self.tokenizer = checkpoint.tokenizer(split_special_tokens=True)

    def prompt(self, turns: Sequence[Turn]) -> Prompt:
        return Prompt.assemble(self.family.spell(turns), self.tokenizer, self.family.placeholder)

    def read(self, state: LlamaState, prompt: Prompt) -> Job[Reading]:
        """Cache what is not cached, but for the final token. The `ASKING` rows must be among those."""
        state.embeddings.update(prompt.embeddings)
        prefill = Prefill(state, prompt.tokens[:-1], ASKING)
        yield Decode(self.loop, prefill)
        attention = self.decoder.mean_attention(state.cache, torch.cat(prefill.queries))
        return Reading(torch.cat(prefill.features), attention)


def reusable(prompt: Prompt, keys: Sequence[Hashable]) -> int:
    """How many rows of a cache that holds `keys` may stand for the start of `prompt`.

    Part of a message never does, or a client could find another's words by trying one token at a time.
    """
    same = next((row for row, (a, b) in enumerate(zip(prompt.keys, keys, strict=False)) if a != b), None)
    rows = len(keys) if same is None else max(row for row in prompt.breaks if row <= same)
    return max(min(rows, len(prompt.keys) - 1 - ASKING), 0)
