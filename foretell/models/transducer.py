"""The head of a token-and-duration transducer (TDT): an LSTM predictor over tokens, and the joint network."""

from collections.abc import Sequence

import torch
from torch import Tensor

from foretell.api.errors import ModelError
from foretell.kernels import Backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.layers import Loader


class Transducer:
    """A predictor's state is one row: its output, and then each layer's hidden and cell state."""

    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        config, loader = checkpoint.config, Loader(checkpoint, backend, "")
        if config.get("hidden_act", "relu") != "relu":
            raise ModelError(f"the joint network of {checkpoint.name} must use a ReLU")
        self.durations: list[int] = list(config.get("durations", range(5)))
        """The numbers of frames that a step may advance by."""
        self.max_symbols_per_step: int = config.get("max_symbols_per_step", 10)
        self._embeddings = backend.place(loader["decoder.embedding.weight"]).clone()
        self.vocab_size, self._size = self._embeddings.shape
        self.blank: int = config.get("blank_token_id", self.vocab_size - 1)
        lstm = loader.submodule("decoder.lstm")
        self._layers = [
            [backend.linear(lstm[f"weight_{k}_l{index}"], lstm[f"bias_{k}_l{index}"]) for k in ("ih", "hh")]
            for index in range(config.get("num_decoder_layers", 2))
        ]
        self._projector, self._head = loader.linear("decoder.decoder_projector"), loader.linear("joint.head")
        zeros = self._embeddings.new_zeros(1, (1 + 2 * len(self._layers)) * self._size)
        self.initial_state = self.predict([self.blank], zeros)[0]

    def predict(self, tokens: Sequence[int], states: Tensor) -> Tensor:
        """The state after each token, from the state before it."""
        x, before, after = self._embeddings[list(tokens)], states.chunk(1 + 2 * len(self._layers), 1), []
        for (input_proj, hidden_proj), hidden, cell in zip(
            self._layers, before[1::2], before[2::2], strict=True
        ):
            input_gate, forget_gate, update, output_gate = hidden_proj(hidden, input_proj(x)).chunk(4, 1)
            cell = torch.addcmul(forget_gate.sigmoid() * cell, input_gate.sigmoid(), update.tanh())
            x = output_gate.sigmoid() * cell.tanh()
            after += x, cell
        return torch.cat([self._projector(x), *after], dim=1)

    def joint(self, frames: Tensor, states: Tensor) -> Tensor:
        """fp32 logits of the tokens and then of the durations, for each encoder frame and predictor state."""
        return self._head((frames + states[:, : self._size]).relu_()).float()
