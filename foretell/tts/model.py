"""A speech language model as a target for the decode loop, with its head cut to the legal codes.

The loop sees its own numbering: 0 is the stop token, the codes follow slot by slot, and a prompt's text comes
after those. Only the first two kinds have logits.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from foretell.api.errors import ModelError
from foretell.kernels import Backend, TreeBatch
from foretell.kernels.torch.recurrent_draft import CodebookHeads
from foretell.models.checkpoint import Checkpoint
from foretell.models.llama import Llama, LlamaConfig, LlamaState
from foretell.models.target import Output
from foretell.tts.layout import Layout

STOP = 0

_KV_ROWS = 16384


class SpeechModel:
    def __init__(self, checkpoint: Checkpoint, layout: Layout, backend: Backend) -> None:
        self.checkpoint, self.layout, self.backend = checkpoint, layout, backend
        size, slots, known = layout.size, layout.slots, LlamaConfig.from_checkpoint(checkpoint).vocab_size
        self.vocabulary = 1 + slots * size
        self.ids = [layout.stop, *range(layout.first_code, layout.first_code + slots * size)]
        """The checkpoint's token for each that has a logit."""
        if max(self.ids) >= known:
            raise ModelError(f"the tokenizer of {checkpoint.name} has more tokens than its embeddings")
        self.legal = [range(slot * size + (slot > 0), 1 + (slot + 1) * size) for slot in range(slots)]
        """By slot. Speech may stop only between frames."""
        ids = torch.tensor(self.ids)
        self.decoder = Llama(checkpoint, backend, _KV_ROWS, [ids[own.start : own.stop] for own in self.legal])
        self.slots = CodebookHeads(self.decoder.lm_heads, self.legal, self.vocabulary)
        self.pool = self.decoder.pool
        self._ids = torch.cat([ids, torch.arange(known)]).to(backend.device, torch.int32)
        following = [self.slot_after(token) for token in range(len(self._ids))]
        self._following = backend.place(torch.tensor(following)[:, None])

    def slot_after(self, token: int) -> int:
        return ((token - 1) // self.layout.size + 1) % self.layout.slots if 0 < token < self.vocabulary else 0

    def renumber(self, prompt: Sequence[int]) -> list[int]:
        first = self.layout.first_code
        codes = range(first, first + self.vocabulary - 1)
        return [token - first + 1 if token in codes else token + self.vocabulary for token in prompt]

    def codes(self, tokens: Sequence[int]) -> Tensor:
        """[frames, slots], from whole frames of output."""
        return (torch.tensor(tokens, dtype=torch.int64).view(-1, self.layout.slots) - 1) % self.layout.size

    def embeddings(self) -> Tensor:
        """fp32 [vocabulary, width], on the CPU."""
        return self.checkpoint[f"{self.decoder.config.prefix}embed_tokens.weight"][self.ids].float()

    def verify(self, states: Sequence[LlamaState], tokens: Tensor, batch: TreeBatch) -> Output:
        """A last column of the hidden states holds the slot that each node predicts."""
        hidden = self.decoder.verify(states, self._ids.index_select(0, tokens), batch).hidden
        return Output(torch.cat([hidden, self._following.index_select(0, tokens)], 1))

    def logits(self, hidden: Tensor) -> Tensor:
        states, heads = hidden[:, :-1], self.decoder.lm_heads
        if len(heads) == 1:
            return heads[0](states)
        return self.backend.slot_logits(self.slots, states, [*map(int, hidden[:, -1].tolist())])
