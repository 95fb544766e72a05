"""One step of a token-and-duration transducer (TDT): its LSTM predictor and its joint network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from foretell.kernels.torch.linear import Linear

NO_TOKEN = -1


class TransducerStep(Protocol):
    def __call__(
        self, tokens: Sequence[int], states: Tensor, frames: Tensor, logit_bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Advance each row's predictor by its token, unless that is `NO_TOKEN`, and join it with its frame.

        A state is the predictor's output, and then each layer's hidden and cell state. The results are the
        new states, and fp32 log-probabilities of the tokens followed by those of the durations.
        """


@dataclass(frozen=True)
class TransducerNetworks:
    embeddings: Tensor
    """[vocab_size, hidden_size]"""
    lstm: Sequence[tuple[Linear, Linear]]
    """Each layer's projections of its input and of its hidden state."""
    projector: Linear
    head: Linear

    def __call__(
        self, tokens: Sequence[int], states: Tensor, frames: Tensor, logit_bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        vocab_size, size = self.embeddings.shape
        if rows := [row for row, token in enumerate(tokens) if token != NO_TOKEN]:
            states = states.clone()
            states[rows] = self._predict([tokens[row] for row in rows], states[rows])
        logits = self.head((frames + states[:, :size]).relu_(), logit_bias).float()
        return states, torch.cat(
            [logits[:, :vocab_size].log_softmax(1), logits[:, vocab_size:].log_softmax(1)], 1
        )

    def _predict(self, tokens: list[int], states: Tensor) -> Tensor:
        x, before, after = self.embeddings[tokens], states.chunk(1 + 2 * len(self.lstm), 1), list[Tensor]()
        for (input_proj, hidden_proj), hidden, cell in zip(
            self.lstm, before[1::2], before[2::2], strict=True
        ):
            input_gate, forget_gate, update, output_gate = hidden_proj(hidden, input_proj(x)).chunk(4, 1)
            cell = torch.addcmul(forget_gate.sigmoid() * cell, input_gate.sigmoid(), update.tanh())
            x = output_gate.sigmoid() * cell.tanh()
            after += x, cell
        return torch.cat([self.projector(x), *after], dim=1)
