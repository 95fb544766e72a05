"""Calls to `chain.c`. The layers' shapes are checked once, as their structures are made."""

import ctypes
from collections.abc import Sequence
from ctypes import c_long
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from foretell.kernels.acceptance import Sampling
from foretell.kernels.chain import Recurrence, Slots
from foretell.kernels.linear import Linear
from foretell.kernels.native.linear import NativeLinear
from foretell.kernels.native.sampling import settings


class Chains:
    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        self._library, self._threads = library, threads
        self._packed = WeakKeyDictionary[Slots | Recurrence, Any]()
        """Every field of the C structures is a pointer or a long, so each is an array of longs."""

    def slot_logits(self, slots: Slots, hidden: Tensor, which: Sequence[int]) -> Tensor:
        packed, rows = self._slots(slots, hidden), len(which)
        if hidden.shape[0] != rows:
            raise ValueError(f"{hidden.shape[0]} rows need as many slots, not {rows}")
        logits = torch.empty(rows, slots.vocabulary, dtype=torch.float32)
        self._library.slot_logits(
            packed,
            hidden.data_ptr(),
            hidden.stride(0),
            rows,
            (c_long * rows)(*which),
            logits.data_ptr(),
            self._threads,
        )
        return logits

    def draw(
        self,
        network: Recurrence,
        hidden: Tensor,
        token: int,
        slot: int,
        sampling: Sampling,
        keys: Sequence[int],
    ) -> tuple[list[int], Tensor]:
        slots, length = network.slots, len(keys)
        if not (0 <= token < slots.vocabulary and 0 <= slot < len(slots.heads) and hidden.shape[0] == 1):
            raise ValueError("a chain starts from one hidden state, a token and a slot")
        chain, q = (c_long * length)(*keys), torch.empty(length, slots.vocabulary, dtype=torch.float32)
        self._library.draw_chain(
            *(
                self._network(network, hidden.shape[1]),
                self._slots(slots, hidden),
                hidden.data_ptr(),
                token,
                slot,
            ),
            *(settings(sampling, slots.vocabulary), length, chain, q.data_ptr(), self._threads),
        )
        return [token for token in chain if token >= 0], q

    def _slots(self, slots: Slots, hidden: Tensor) -> Any:
        width = hidden.shape[1]
        if (packed := self._packed.get(slots)) is None:
            if not all(0 <= legal.start < legal.stop <= slots.vocabulary for legal in slots.legal):
                raise ValueError("a slot's tokens must be within the vocabulary")
            pairs = zip(slots.heads, slots.legal, strict=True)
            table = _longs(
                *(n for head, own in pairs for n in (_address(head, width, len(own)), own.start, len(own)))
            )
            packed = self._packed[slots] = (
                _longs(ctypes.addressof(table), len(slots.heads), slots.vocabulary, width),
                table,
            )
        if width != packed[0][3] or hidden.dtype is not torch.float32 or hidden.stride(1) != 1:
            raise ValueError(f"expected fp32 rows of {packed[0][3]} adjacent values")
        return packed[0]

    def _network(self, network: Recurrence, width: int) -> Any:
        if (packed := self._packed.get(network)) is None:
            tokens, inner = network.tokens, getattr(network.up, "outputs", 0)
            shape = network.slots.vocabulary, width
            if tokens.shape != shape or tokens.dtype is not torch.float32 or not tokens.is_contiguous():
                raise ValueError(f"the tokens' rows must be contiguous fp32 of {shape}")
            layers = (network.state, width, width), (network.up, width, inner), (network.down, inner, width)
            addresses = (_address(*layer) for layer in layers)
            packed = self._packed[network] = _longs(*addresses, tokens.data_ptr(), inner, network.stop)
        return packed


def _longs(*values: int) -> Any:
    return (c_long * len(values))(*values)


def _address(layer: Linear, inputs: int, outputs: int) -> int:
    if not isinstance(layer, NativeLinear) or (layer.inputs, layer.outputs) != (inputs, outputs):
        raise ValueError(f"expected one of this back end's layers, from {inputs} values to {outputs}")
    return layer.address
