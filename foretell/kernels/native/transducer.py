"""Calling `transducer.c`."""

import ctypes
from collections.abc import Sequence
from ctypes import c_long

import torch
from torch import Tensor

from foretell.kernels.native.conformer import check_contiguous, require
from foretell.kernels.native.linear import layer_address
from foretell.kernels.torch.transducer import TransducerNetworks


class NativeTransducerStep:
    def __init__(self, library: ctypes.CDLL, threads: int, networks: TransducerNetworks) -> None:
        self._kernel, self._threads, self._networks = library.transducer_step, threads, networks
        (vocab_size, size), outputs = networks.embeddings.shape, getattr(networks.head, "out_features", 0)
        require(size % 16 == 0 and outputs > vocab_size, "a predictor's size divisible by 16, and durations")
        self._vocab_size, self._sizes = vocab_size, ((1 + 2 * len(networks.lstm)) * size, size, outputs)
        fields = (
            check_contiguous(networks.embeddings, vocab_size, size),
            *(layer_address(networks.projector, size, size), layer_address(networks.head, size, outputs)),
            *(vocab_size, outputs - vocab_size, size, len(networks.lstm)),
            *(layer_address(layer, size, 4 * size) for layers in networks.lstm for layer in layers),
        )
        self._struct = (c_long * len(fields))(*fields)

    def __call__(
        self, tokens: Sequence[int], states: Tensor, frames: Tensor, logit_bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        rows, (state_size, size, outputs) = len(tokens), self._sizes
        if max(tokens) >= self._vocab_size:
            raise ValueError(f"the vocabulary has {self._vocab_size} tokens")
        new_states, logprobs = torch.empty_like(states), torch.empty(rows, outputs, dtype=torch.float32)
        self._kernel(
            *(self._struct, (c_long * rows)(*tokens)),
            *(check_contiguous(states, rows, state_size), check_contiguous(frames, rows, size)),
            None if logit_bias is None else check_contiguous(logit_bias, rows, outputs),
            *(rows, new_states.data_ptr(), logprobs.data_ptr(), self._threads),
        )
        return new_states, logprobs
