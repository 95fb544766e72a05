"""A vision-language checkpoint: its family's vision side on the shared decoder."""

from collections.abc import Callable, Generator, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foretell.api.errors import ModelError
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

_SLICE = 128  # tokens of a prompt between pauses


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
        self.tokenizer = checkpoint.tokenizer(split_special_tokens=True)

    def prompt(self, turns: Sequence[Turn]) -> Prompt:
        return Prompt.assemble(self.family.spell(turns), self.tokenizer, self.family.placeholder)

    def read(self, state: LlamaState, prompt: Prompt) -> Generator[None, None, Reading]:
        """Cache what is not cached, but for the final token. The `ASKING` rows must be among those."""
        state.embeddings.update(prompt.embeddings)
        cache, end, parts = state.cache, len(prompt.tokens) - 1, []
        while (left := end - cache.length) > 0:
            yield
            count = left if left < _SLICE + ASKING else _SLICE
            output, queries = self.decoder.prefill(state, prompt.tokens[cache.length : cache.length + count])
            assert output.features is not None
            parts.append(output.features)
        return Reading(torch.cat(parts), self.decoder.mean_attention(cache, queries[-ASKING:]))


def reusable(prompt: Prompt, keys: Sequence[Hashable]) -> int:
    """How many rows of a cache that holds `keys` may stand for the start of `prompt`.

    Part of a message never does, or a client could find another's words by trying one token at a time.
    """
    same = next((row for row, (a, b) in enumerate(zip(prompt.keys, keys, strict=False)) if a != b), None)
    rows = len(keys) if same is None else max(row for row in prompt.breaks if row <= same)
    return max(min(rows, len(prompt.keys) - 1 - ASKING), 0)
