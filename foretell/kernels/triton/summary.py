"""Eight numbers for each node, from which a kernel gets any token's chance without stored probabilities."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from foretell.kernels import noise
from foretell.kernels.acceptance import Sampling
from foretell.kernels.batch import TreeBatch

FIELDS = tl.constexpr(8)
# From the host. The key is 32 bits in a float's place.
KEY, TEMPERATURE, TOP_K, TOP_P = map(tl.constexpr, range(4))
# From the kernels: the lowest logit that truncation keeps, the highest logit, the sum of exp(logit - TOP),
# and that sum over the kept tokens at the node's temperature.
CUTOFF, TOP, TOTAL, KEPT_TOTAL = map(tl.constexpr, range(4, 8))


def begin_summaries(batch: TreeBatch, samplings: Sequence[Sampling], vocabulary: int) -> Tensor:
    """fp32 [nodes, FIELDS], in one copy to the device."""
    table = np.zeros((batch.nodes, FIELDS.value), dtype=np.float32)
    table[:, CUTOFF.value] = -np.inf
    for span, sampling in zip(batch.spans, samplings, strict=True):
        if sampling.temperature > 0:
            own = slice(span.first, span.first + span.nodes)
            keys = [noise.key(sampling.seed, span.prefix + depth) for depth in batch.depths[own]]
            table.view(np.uint32)[own, KEY.value] = keys
            top_k = sampling.top_k if sampling.top_k < vocabulary else 0
            table[own, TEMPERATURE.value : CUTOFF.value] = sampling.temperature, top_k, sampling.top_p
    return torch.from_numpy(table).to(batch.device, non_blocking=True)


@triton.jit
def key_of(summary: tl.tensor) -> tl.tensor:
    return tl.load(summary + KEY).to(tl.uint32, bitcast=True)


@triton.jit
def chance(row: tl.tensor, summary: tl.tensor, tokens: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """p of these tokens, given the node's row of logits. It is 0 where `mask` is false."""
    x = tl.load(row + tokens, mask, -float("inf")).to(tl.float32)
    weight = tl.exp((x - tl.load(summary + TOP)) / tl.load(summary + TEMPERATURE))
    return tl.where(x >= tl.load(summary + CUTOFF), weight / tl.load(summary + KEPT_TOTAL), 0.0)


@triton.jit
def emit(row: tl.tensor, summary: tl.tensor, pick: tl.tensor, logprob: tl.tensor, token: tl.tensor) -> None:
    """Make `token` the node's pick."""
    x = tl.load(row + token).to(tl.float32)
    tl.store(pick, token)
    tl.store(logprob, x - tl.load(summary + TOP) - tl.log(tl.load(summary + TOTAL)))
