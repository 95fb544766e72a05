"""Compiles a model's kernels when it is loaded, so that no request waits for the compiler.

Triton compiles a kernel again for each set of constants, and for whether each integer and address is a
multiple of 16. The kernels opt out of the latter for all that differs between passes or vocabularies, which
leaves the few variants that are launched here. Triton keeps them on disk for later starts.
"""

from itertools import product

import torch
import triton

from foretell.kernels.batch import TreeBatch
from foretell.kernels.torch.rejection_sampling import GroupTable
from foretell.kernels.torch.sampling import Sampling
from foretell.kernels.triton import attention, kv_compaction, rejection_sampling, verify_tree


def compile_attention(like: torch.Tensor, group: int, head_dim: int, cross_attention: bool) -> None:
    """Each size of query block, with a whole prefix and with a split one. `like` has the type and device."""
    sizes = {max(block // triton.next_power_of_2(group), 1) for block in (16, 32, 64)}
    for nodes, prefix in product(sizes, (1, 2 * attention.MIN_SPLIT_ROWS)):
        batch = TreeBatch([range(-1, nodes - 1)], [0], [prefix], like.device)
        q, k, v = like.new_zeros(nodes, group + 2, head_dim).split_with_sizes([group, 1, 1], 1)
        cache = like.new_zeros(2, 1, batch.tree_end, head_dim)
        attention.attention(q, (k, v), cache, batch, None, min_programs=64)
        if cross_attention:
            key_bias = torch.zeros(batch.tree_end, device=like.device)
            attention.attention(q, None, cache, batch, key_bias, min_programs=64)


def compile_acceptance(like: torch.Tensor, head_dim: int) -> None:
    """Sampling, every acceptance rule, and compaction."""
    batch, samplings = TreeBatch([[-1, 0]], [0], [0], like.device), [Sampling(1.0, top_k=1)]
    logits, tokens = like.new_zeros(2, 2), like.new_zeros(2, dtype=torch.int32)
    singletons = GroupTable(tokens[:1], tokens[:0], vocab_size=2)
    rejection_sampling.accept_rejection(logits, tokens, batch, samplings, {})
    rejection_sampling.accept_rejection(logits, tokens, batch, samplings, {}, singletons)
    verify_tree.accept_tolerance(logits, tokens, batch, samplings, tokens, range(2))
    paths = verify_tree.accept_exact(tokens, tokens, batch)
    kv_compaction.compact(like.new_zeros(1, 2, 1, 2, head_dim), batch, paths)
