"""Tolerance acceptance for action bins, torch path. It is lossy: a near miss is emitted as it was drafted.

This is Spec-VLA's relaxed acceptance (arXiv:2507.22424), with a tolerance for each node where it has one
for all. The bound holds given the accepted tokens before a node, not against plain decoding's whole output.
"""

from collections.abc import Sequence

from torch import Tensor

from foretell.kernels.acceptance import Accepted, Paths, Sampling, pick_tokens
from foretell.kernels.batch import TreeBatch


def accept_tolerance(
    logits: Tensor,
    tokens: Tensor,
    batch: TreeBatch,
    samplings: Sequence[Sampling],
    tolerances: Tensor,
    bins: range,
) -> Accepted:
    """The deepest path on which each node is within its tolerance (int32 [nodes]) of its parent's pick.

    Tolerance 0 is exact, and so is any comparison unless both tokens are in `bins`. Of equally deep paths,
    the one with the least total error wins, and then the first.
    """
    check_tolerances(tolerances, bins, logits)
    drafted, allowed = tokens.tolist(), tolerances.tolist()
    picks = pick_tokens(logits, batch, samplings)[0].tolist()
    chosen = []
    for tree, (first, *_) in zip(batch.trees, batch.spans, strict=True):
        paths, errors = {0: [0]}, {0: 0}
        for node, parent in enumerate(tree):
            if parent in paths:
                token, pick = drafted[first + node], picks[first + parent]
                error = abs(token - pick)
                if error == 0 or (error <= allowed[first + node] and token in bins and pick in bins):
                    paths[node], errors[node] = [*paths[parent], node], errors[parent] + error
        _, _, last = min((-len(path), errors[node], node) for node, path in paths.items())
        for node in paths[last][1:]:
            picks[first + tree[node]] = drafted[first + node]
        chosen.append(paths[last])
    return Accepted.of(Paths.pack(chosen, batch), picks, logits)


def check_tolerances(tolerances: Tensor, bins: range, logits: Tensor) -> None:
    nodes, vocabulary = logits.shape
    if tolerances.shape != (nodes,) or bins.step != 1 or bins.start < 0 or bins.stop > vocabulary:
        raise ValueError(
            f"expected {nodes} tolerances, and bins that are consecutive tokens below {vocabulary}"
        )
