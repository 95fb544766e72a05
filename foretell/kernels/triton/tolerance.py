"""Tolerance acceptance: the walk of exact acceptance, with room for a near miss."""

from collections.abc import Sequence

from torch import Tensor

from foretell.kernels.acceptance import Accepted, Sampling
from foretell.kernels.batch import TreeBatch
from foretell.kernels.tolerance import check_tolerances
from foretell.kernels.triton.acceptance import summarize
from foretell.kernels.triton.checks import check_per_node
from foretell.kernels.triton.walk import empty_paths, node_lanes, walk


def accept_tolerance(
    logits: Tensor,
    tokens: Tensor,
    batch: TreeBatch,
    samplings: Sequence[Sampling],
    tolerances: Tensor,
    bins: range,
) -> Accepted:
    check_tolerances(tolerances, bins, logits)
    check_per_node("tokens", tokens, batch)
    check_per_node("tolerances", tolerances, batch)
    picks, logprobs, summaries = summarize(logits, batch, samplings)
    paths = empty_paths(batch)
    walk[(len(batch.spans),)](
        *(tokens, picks, batch.parents, batch.span_table, *paths, paths.nodes.shape[1]),
        *(
            tolerances,
            logits,
            summaries,
            logprobs,
            logits.stride(0),
            bins.start,
            bins.stop,
            node_lanes(batch),
        ),
    )
    return Accepted(paths, picks, logprobs)
