"""The back end that calls the C kernels. C checks nothing, so every shape and bound is checked here."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from foretell.api.errors import ModelError
from foretell.kernels.acceptance import Accepted, Paths, Sampling
from foretell.kernels.backend import Backend
from foretell.kernels.batch import TreeBatch
from foretell.kernels.chain import Recurrence, Slots
from foretell.kernels.groups import GroupTable, check_table
from foretell.kernels.linear import Activation, Linear, Norm
from foretell.kernels.native import sampling as sampler
from foretell.kernels.native.chain import Chains
from foretell.kernels.native.linear import NativeLinear
from foretell.kernels.rejection import Proposals, check_proposals


class NativeBackend(Backend):
    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        super().__init__(torch.device("cpu"), "int8", threads)
        vectors = "AVX-512" if library.lanes() == 16 else "AVX2"
        self.name = f"native ({vectors}{' VNNI' if library.vnni() else ''})"
        self.cache_dtype = torch.float16  # decoding is bound by memory traffic
        self._library, self._chains = library, Chains(library, threads)

    def claim_threads(self) -> None:
        # The C kernels have their own threads, and torch's would spin beside them.
        torch.set_num_threads(1)

    def linear(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        norm: Norm | None = None,
        activation: Activation | None = None,
    ) -> Linear:
        return NativeLinear(self._library, self.threads, weight, bias, norm, activation)

    def tree_attention(self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, batch: TreeBatch) -> Tensor:
        stride = _row_stride(k)
        shape = (batch.nodes, cache.shape[1], cache.shape[3])
        if k.shape != shape or v.shape != shape or _row_stride(v) != stride:
            raise ValueError(f"keys and values must both be {shape}, with the same strides")
        return self._attend(q, (k.data_ptr(), v.data_ptr(), stride), cache, batch, batch.tree_end, None)

    def cross_attention(
        self, q: Tensor, cache: Tensor, batch: TreeBatch, key_bias: Tensor | None = None
    ) -> Tensor:
        bias = _bias_address(key_bias, cache.shape[2])
        return self._attend(q, (None, None, 0), cache, batch, batch.prefix_end, bias)

    def _attend(
        self,
        q: Tensor,
        new: tuple[int | None, int | None, int],
        cache: Tensor,
        batch: TreeBatch,
        end: int,
        bias: int | None,
    ) -> Tensor:
        (nodes, heads, size), (halves, kv_heads, capacity, cache_size) = q.shape, cache.shape
        if cache.dtype is not torch.float16 or not cache.is_contiguous() or (halves, cache_size) != (2, size):
            raise ValueError(f"the cache must be contiguous fp16 of [2, kv_heads, rows, {size}]")
        if nodes != batch.nodes or heads % kv_heads or end > capacity:
            raise ValueError(f"queries of {q.shape} and a cache of {cache.shape} do not fit this batch")
        out = torch.empty(nodes, heads * size, dtype=torch.float32)
        self._library.tree_attention(
            *(q.data_ptr(), _row_stride(q), *new, cache.data_ptr(), capacity, heads, kv_heads, size),
            *(batch.span_table.data_ptr(), len(batch.spans), batch.parents.data_ptr(), bias),
            *(out.data_ptr(), self.threads),
        )
        return out

    def dense_attention(self, q: Tensor, k: Tensor, v: Tensor, key_bias: Tensor | None = None) -> Tensor:
        (length, heads, size), stride = q.shape, _row_stride(q)
        if any(x.shape != q.shape or _row_stride(x) != stride for x in (k, v)):
            raise ValueError("queries, keys and values must have the same shape and strides")
        out = torch.empty(length, heads * size, dtype=torch.float32)
        self._library.dense_attention(
            *(q.data_ptr(), k.data_ptr(), v.data_ptr(), stride, length, heads, size),
            *(_bias_address(key_bias, length), out.data_ptr(), self.threads),
        )
        return out

    def pick_tokens(
        self, logits: Tensor, batch: TreeBatch, samplings: Sequence[Sampling]
    ) -> tuple[Tensor, Tensor]:
        if not any(sampling.temperature for sampling in samplings):
            return self._greedy(logits)
        if not sampler.suits(samplings):
            return super().pick_tokens(logits, batch, samplings)
        sampler.sample(self._library, logits, picked := self._greedy(logits), batch, samplings)
        return picked

    def draw(self, logits: Tensor, sampling: Sampling, key: int) -> tuple[int, Tensor]:
        if not sampler.suits([sampling]):
            return super().draw(logits, sampling, key)
        _check_logits(logits)
        return sampler.draw(self._library, logits, sampling, key)

    def slot_logits(self, slots: Slots, hidden: Tensor, which: Sequence[int]) -> Tensor:
        return self._chains.slot_logits(slots, hidden, which)

    def draw_chain(
        self,
        network: Recurrence,
        hidden: Tensor,
        token: int,
        slot: int,
        sampling: Sampling,
        keys: Sequence[int],
    ) -> tuple[list[int], Tensor]:
        draw = self._chains.draw if sampler.suits([sampling]) else super().draw_chain
        return draw(network, hidden, token, slot, sampling, keys)

    def accept_rejection(
        self,
        logits: Tensor,
        tokens: Tensor,
        batch: TreeBatch,
        samplings: Sequence[Sampling],
        proposals: Proposals,
    ) -> Accepted:
        walked = self._walk(logits, tokens, batch, samplings, proposals, None)
        return walked or super().accept_rejection(logits, tokens, batch, samplings, proposals)

    def accept_groups(
        self,
        logits: Tensor,
        tokens: Tensor,
        batch: TreeBatch,
        samplings: Sequence[Sampling],
        proposals: Proposals,
        table: GroupTable,
    ) -> Accepted:
        check_table(table, logits, batch)
        walked = self._walk(logits, tokens, batch, samplings, proposals, table)
        return walked or super().accept_groups(logits, tokens, batch, samplings, proposals, table)

    def _walk(
        self,
        logits: Tensor,
        tokens: Tensor,
        batch: TreeBatch,
        samplings: Sequence[Sampling],
        proposals: Proposals,
        table: GroupTable | None,
    ) -> Accepted | None:
        """None for what only the torch path does: trees, chosen drafts, and other truncations."""
        if not (sampler.suits(samplings) and sampler.are_drawn_chains(batch, proposals)):
            return None
        check_proposals(logits, samplings, proposals)
        picked = self._greedy(logits)
        lengths = sampler.sample(
            self._library, logits, picked, batch, samplings, tokens.tolist(), proposals, table
        )
        return Accepted(Paths.pack([range(length) for length in lengths], batch), *picked)

    def _greedy(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        _check_logits(logits)
        (rows, vocabulary), stride = logits.shape, logits.stride(0)
        tokens, logprobs = torch.empty(rows, dtype=torch.int32), torch.empty(rows, dtype=torch.float32)
        self._library.pick_greedy(
            logits.data_ptr(), stride, rows, vocabulary, tokens.data_ptr(), logprobs.data_ptr(), self.threads
        )
        return tokens, logprobs


def _check_logits(logits: Tensor) -> None:
    if logits.dtype is not torch.float32 or logits.stride(1) != 1 or not logits.numel():
        raise ValueError("logits must be fp32 rows of adjacent values")


def _row_stride(x: Tensor) -> int:
    (_, heads, size), (stride, head_stride, step) = x.shape, x.stride()
    if size % 64:
        raise ModelError(
            f"the C kernels need a head size divisible by 64, not {size}; set FORETELL_KERNELS=torch"
        )
    if x.dtype is not torch.float32 or step != 1 or (heads > 1 and head_stride != size):
        raise ValueError("expected fp32 [nodes, heads, size] with each node's heads side by side")
    return stride


def _bias_address(key_bias: Tensor | None, length: int) -> int | None:
    if key_bias is None:
        return None
    if key_bias.shape != (length,) or key_bias.dtype is not torch.float32 or not key_bias.is_contiguous():
        raise ValueError(f"the key bias must be contiguous fp32 of [{length}]")
    return key_bias.data_ptr()
