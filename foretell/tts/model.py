"""A speech language model as a target for the decode loop, with its output head cut down to the audio codes.

The loop sees compact token ids: 0 is the stop token, the codes follow codebook by codebook, and a prompt's
text tokens come after those. Only the stop token and the codes have logits.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from foretell.api.errors import ModelError
from foretell.kernels import Backend, TreeBatch
from foretell.kernels.torch.recurrent_draft import CodebookHeads
from foretell.models.checkpoint import Checkpoint
from foretell.models.llama import Llama, LlamaConfig, LlamaState
from foretell.models.target import Output

STOP = 0

_KV_ROWS = 16384


class Reference(NamedTuple):
    """An earlier phrase and its speech, in the checkpoint's token ids. It keeps the speaker the same."""

    phrase: str
    tokens: Sequence[int]


@dataclass(kw_only=True)
class Layout(ABC):
    """All that differs between families of speech models: the prompt, the audio tokens and the codec."""

    first_code: int
    """Code `c` of codebook `b` is the checkpoint's token `first_code + b * codebook_size + c`."""
    codebook_size: int
    num_codebooks: int
    """A frame is one token from each, in order."""
    stop_token: int
    codec: str
    """A hub name or a folder."""
    temperature: float
    top_k: int
    language: str = "en"
    scripts: tuple[str, ...] = ("LATIN",)

    def split_phrases(self, sentence: str) -> list[str]:
        """Split a normalized sentence into phrases, one for each generation. Raises if it cannot be said."""
        return [sentence]

    @abstractmethod
    def prompt(self, phrase: str, reference: Reference | None) -> list[int]: ...


def token_ranges(num_codebooks: int, size: int) -> list[range]:
    """The legal compact ids for each codebook. The first has `STOP` too: speech stops only between frames."""
    return [range(index * size + (index > 0), 1 + (index + 1) * size) for index in range(num_codebooks)]


class SpeechModel:
    def __init__(self, checkpoint: Checkpoint, layout: Layout, backend: Backend) -> None:
        self.checkpoint, self.layout, self.backend = checkpoint, layout, backend
        ranges = token_ranges(layout.num_codebooks, layout.codebook_size)
        self.vocab_size, num_embeddings = ranges[-1].stop, LlamaConfig.from_checkpoint(checkpoint).vocab_size
        self._code_ids = range(layout.first_code, layout.first_code + self.vocab_size - 1)
        self.checkpoint_ids = [layout.stop_token, *self._code_ids]
        if max(self.checkpoint_ids) >= num_embeddings:
            raise ModelError(f"the tokenizer of {checkpoint.name} has more tokens than its embeddings")
        ids = torch.tensor(self.checkpoint_ids)
        self.decoder = Llama(checkpoint, backend, _KV_ROWS, [ids[r.start : r.stop] for r in ranges])
        self.codebooks = CodebookHeads(self.decoder.lm_heads, ranges, self.vocab_size)
        self.pool = self.decoder.pool
        self._column_codebooks = backend.place(torch.tensor([n for n, r in enumerate(ranges) for _ in r]))
        # Both tables are indexed by compact id, text included.
        self._input_ids = torch.cat([ids, torch.arange(num_embeddings)]).to(backend.device, torch.int32)
        next_codebooks = [self.next_codebook(token) for token in range(len(self._input_ids))]
        self._next_codebooks = backend.place(torch.tensor(next_codebooks)[:, None])

    def next_codebook(self, token: int) -> int:
        """The codebook of the token that follows this one."""
        size, count = self.layout.codebook_size, self.layout.num_codebooks
        return ((token - 1) // size + 1) % count if STOP < token < self.vocab_size else 0

    def to_compact_ids(self, prompt: Sequence[int]) -> list[int]:
        codes = self._code_ids
        return [1 + token - codes.start if token in codes else token + self.vocab_size for token in prompt]

    def to_codes(self, output: Sequence[int]) -> Tensor:
        """[frames, codebooks]: the codec's input, without the stop token or an incomplete last frame."""
        tokens, count = [token - 1 for token in output if token != STOP], self.layout.num_codebooks
        frames = torch.tensor(tokens[: len(tokens) // count * count], dtype=torch.int64).view(-1, count)
        return frames % self.layout.codebook_size

    def embeddings(self) -> Tensor:
        """fp32 [vocab_size, width], on the CPU."""
        name = f"{self.decoder.config.prefix}embed_tokens.weight"
        return self.checkpoint[name][self.checkpoint_ids].float()

    def forward(self, states: Sequence[LlamaState], tokens: Tensor, batch: TreeBatch) -> Output:
        """The hidden states get one more column: the codebook whose head `logits` must use for that node."""
        hidden = self.decoder.forward(states, self._input_ids.index_select(0, tokens), batch).hidden
        return Output(torch.cat([hidden, self._next_codebooks.index_select(0, tokens)], 1))

    def logits(self, hidden: Tensor) -> Tensor:
        states, heads = hidden[:, :-1], self.decoder.lm_heads
        if len(heads) == 1:
            return heads[0](states)
        if hidden.is_cuda:  # Running every head costs less there than waiting to read which one is needed.
            logits = torch.cat([head(states) for head in heads], 1)
            return logits.masked_fill_(self._column_codebooks != hidden[:, -1:], -torch.inf)
        return self.backend.slot_logits(self.codebooks, states, [*map(int, hidden[:, -1].tolist())])
