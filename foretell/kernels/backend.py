"""One set of kernels for a device and precision. This is the torch path; others replace parts of it."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from foretell.api.options import Precision
from foretell.kernels import acceptance, attention, chain, compaction, groups, int8, rejection, tolerance
from foretell.kernels.acceptance import Accepted, Paths, Sampling
from foretell.kernels.batch import TreeBatch
from foretell.kernels.chain import Recurrence, Slots
from foretell.kernels.groups import GroupTable
from foretell.kernels.linear import Activation, Linear, Norm, UnfusedLinear
from foretell.kernels.rejection import Proposals

_DTYPES = {"int8": torch.float32, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Backend:
    """The functions that each method calls document its arguments."""

    def __init__(self, device: torch.device, precision: Precision, threads: int) -> None:
        self.name = f"torch ({int8.provider()})" if precision == "int8" else "torch"
        self.device = device
        self.precision = precision
        self.threads = threads
        self.dtype = _DTYPES[precision]
        """Of activations."""
        self.cache_dtype = self.dtype

    def claim_threads(self) -> None:
        """Call on the thread that will run the model."""
        torch.set_num_threads(self.threads)

    def linear(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        norm: Norm | None = None,
        activation: Activation | None = None,
    ) -> Linear:
        """Prepare a layer from weights on the CPU, of any float type."""
        matmul: Callable[[Tensor], Tensor]
        if self.precision == "int8":
            matmul = int8.int8_matmul(weight, bias, int8.provider())
        else:
            offset = None if bias is None else self.place(bias)
            matmul = partial(functional.linear, weight=self.place(weight), bias=offset)
        return UnfusedLinear(matmul, norm and norm.to(self.device, self.dtype), activation)

    def place(self, tensor: Tensor) -> Tensor:
        """The tensor on this device, in the type of activations."""
        return tensor.to(self.device, self.dtype)

    def tree_attention(self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, batch: TreeBatch) -> Tensor:
        return attention.tree_attention(q, k, v, cache, batch)

    def cross_attention(
        self, q: Tensor, cache: Tensor, batch: TreeBatch, key_bias: Tensor | None = None
    ) -> Tensor:
        return attention.cross_attention(q, cache, batch, key_bias)

    def dense_attention(self, q: Tensor, k: Tensor, v: Tensor, key_bias: Tensor | None = None) -> Tensor:
        return attention.dense_attention(q, k, v, key_bias)

    def pick_tokens(
        self, logits: Tensor, batch: TreeBatch, samplings: Sequence[Sampling]
    ) -> tuple[Tensor, Tensor]:
        return acceptance.pick_tokens(logits, batch, samplings)

    def draw(self, logits: Tensor, sampling: Sampling, key: int) -> tuple[int, Tensor]:
        return rejection.draw(logits, sampling, key)

    def slot_logits(self, slots: Slots, hidden: Tensor, which: Sequence[int]) -> Tensor:
        return chain.slot_logits(slots, hidden, which)

    def draw_chain(
        self,
        network: Recurrence,
        hidden: Tensor,
        token: int,
        slot: int,
        sampling: Sampling,
        keys: Sequence[int],
    ) -> tuple[list[int], Tensor]:
        return chain.draw_chain(self.draw, network, hidden, token, slot, sampling, keys)

    def accept_exact(self, tokens: Tensor, picks: Tensor, batch: TreeBatch) -> Paths:
        return acceptance.accept_exact(tokens, picks, batch)

    def accept_rejection(
        self,
        logits: Tensor,
        tokens: Tensor,
        batch: TreeBatch,
        samplings: Sequence[Sampling],
        proposals: Proposals,
    ) -> Accepted:
        return rejection.accept_rejection(logits, tokens, batch, samplings, proposals)

    def accept_groups(
        self,
        logits: Tensor,
        tokens: Tensor,
        batch: TreeBatch,
        samplings: Sequence[Sampling],
        proposals: Proposals,
        table: GroupTable,
    ) -> Accepted:
        return groups.accept_groups(logits, tokens, batch, samplings, proposals, table)

    def accept_tolerance(
        self,
        logits: Tensor,
        tokens: Tensor,
        batch: TreeBatch,
        samplings: Sequence[Sampling],
        tolerances: Tensor,
        bins: range,
    ) -> Accepted:
        return tolerance.accept_tolerance(logits, tokens, batch, samplings, tolerances, bins)

    def compact(self, caches: Tensor, batch: TreeBatch, paths: Paths) -> None:
        compaction.compact(caches, batch, paths)
