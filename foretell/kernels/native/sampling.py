"""Calls to `sample.c`, which serves requests that have a top-k and no top-p."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from foretell.kernels import noise
from foretell.kernels.acceptance import Sampling
from foretell.kernels.batch import TreeBatch
from foretell.kernels.groups import GroupTable
from foretell.kernels.rejection import Proposals


class _Sampling(ctypes.Structure):
    _fields_ = (("temperature", ctypes.c_double), ("top_k", ctypes.c_long), ("vocabulary", ctypes.c_long))


def suits(samplings: Sequence[Sampling]) -> bool:
    """Without a top-k, torch's vectorised noise is faster than a draw for each token."""
    return all(s.temperature > 0 and s.top_k > 0 and s.top_p == 1 for s in samplings)


def are_drawn_chains(batch: TreeBatch, proposals: Proposals) -> bool:
    parents = (node for span in batch.spans for node in range(span.first, span.first + span.nodes - 1))
    return not batch.branches and all(
        node in proposals and proposals[node].is_contiguous() for node in parents
    )


def settings(sampling: Sampling, vocabulary: int) -> object:
    return ctypes.byref(_Sampling(sampling.temperature, min(sampling.top_k, vocabulary), vocabulary))


def draw(library: ctypes.CDLL, logits: Tensor, sampling: Sampling, key: int) -> tuple[int, Tensor]:
    token, p = ctypes.c_int32(), torch.empty(logits.shape[1], dtype=torch.float32)
    library.draw(logits.data_ptr(), settings(sampling, len(p)), key, ctypes.byref(token), p.data_ptr())
    return token.value, p


def sample(
    library: ctypes.CDLL,
    logits: Tensor,
    greedy: tuple[Tensor, Tensor],
    batch: TreeBatch,
    samplings: Sequence[Sampling],
    drafted: Sequence[int] = (),
    proposals: Proposals | None = None,
    table: GroupTable | None = None,
) -> list[int]:
    """Turns each row's `greedy` token and log-probability into its pick's. Returns the paths' lengths."""
    (rows, vocabulary), stride, (picks, logprobs) = logits.shape, logits.stride(0), greedy
    if rows != batch.nodes or (proposals is not None and len(drafted) != rows):
        raise ValueError(f"the batch has {batch.nodes} nodes, and each needs one row")
    groups, length, lengths = None, ctypes.c_int32(), []
    if table is not None:
        parts = table.offsets, table.members, table.owner_offsets, table.owners, table.shares
        groups = (ctypes.c_void_p * len(parts))(*(part.data_ptr() for part in parts))
    for (first, nodes, _, prefix), sampling in zip(batch.spans, samplings, strict=True):
        own = range(first, first + nodes)
        keys = (ctypes.c_uint32 * nodes)(*(noise.key(sampling.seed, prefix + batch.depths[n]) for n in own))
        qs = (
            None
            if proposals is None
            else (ctypes.c_void_p * nodes)(*(proposals[n].data_ptr() for n in own[:-1]))
        )
        library.sample(
            *(logits.data_ptr() + 4 * first * stride, stride, nodes, settings(sampling, vocabulary), keys),
            *((ctypes.c_int32 * nodes)(*drafted[first : first + nodes]), qs, groups),
            *(picks.data_ptr() + 4 * first, logprobs.data_ptr() + 4 * first, ctypes.byref(length)),
        )
        lengths.append(length.value)
    return lengths
