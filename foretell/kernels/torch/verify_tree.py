"""Tree verification by matching: follow the draft tokens that equal the target's, or come close to them.

Tolerance acceptance is Spec-VLA's relaxed acceptance (arXiv:2507.22424) of action bins, with a tolerance for
each node where the paper has one for all. It is lossy, since a near miss is emitted as it was drafted. Its
bound holds given the accepted tokens before a node, not against plain decoding's whole output.
"""

from collections.abc import Sequence

from torch import Tensor

from foretell.kernels.batch import Accepted, Paths, TreeBatch
from foretell.kernels.torch.sampling import Sampling, gather_logprobs, pick_tokens


def accept_exact(tokens: Tensor, picks: Tensor, batch: TreeBatch) -> Paths:
    """The longest path on which each node's token is the one that `pick_tokens` sampled at its parent."""
    return Paths.pack(_longest_paths(tokens.tolist(), picks.tolist(), batch), batch)


def accept_tolerance(
    logits: Tensor,
    tokens: Tensor,
    batch: TreeBatch,
    samplings: Sequence[Sampling],
    tolerances: Tensor,
    bins: range,
) -> Accepted:
    """The longest path on which each node is within its tolerance (int32 [nodes]) of the target's token.

    Tolerance 0 is exact, and so is any comparison unless both tokens are in `bins`.
    """
    check_tolerances(tolerances, bins, logits)
    draft_tokens, picks = tokens.tolist(), pick_tokens(logits, batch, samplings)[0].tolist()
    paths = _longest_paths(draft_tokens, picks, batch, tolerances.tolist(), bins)
    for path, tree, span in zip(paths, batch.trees, batch.spans, strict=True):
        for node in path[1:]:
            picks[span.node_start + tree[node]] = draft_tokens[span.node_start + node]
    return Accepted(Paths.pack(paths, batch), *gather_logprobs(logits, picks))


def _longest_paths(
    draft_tokens: list[int],
    target_tokens: list[int],
    batch: TreeBatch,
    tolerances: Sequence[int] = (),
    bins: range = range(0),
) -> list[list[int]]:
    """Of equally long paths, the one with the least total error wins, and then the first."""
    longest = []
    for tree, (node_start, *_) in zip(batch.trees, batch.spans, strict=True):
        paths, errors = {0: [0]}, {0: 0}
        for node, parent in enumerate(tree):
            if parent in paths:
                draft, target = draft_tokens[node_start + node], target_tokens[node_start + parent]
                error = abs(draft - target)
                if not error or (draft in bins and target in bins and error <= tolerances[node_start + node]):
                    paths[node], errors[node] = [*paths[parent], node], errors[parent] + error
        _, _, leaf = min((-len(path), errors[node], node) for node, path in paths.items())
        longest.append(paths[leaf])
    return longest


def check_tolerances(tolerances: Tensor, bins: range, logits: Tensor) -> None:
    num_nodes, vocab_size = logits.shape
    if tolerances.shape != (num_nodes,) or bins.step != 1 or bins.start < 0 or bins.stop > vocab_size:
        raise ValueError(f"expected {num_nodes} tolerances, and consecutive bins below {vocab_size}")
