import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from foretell.kernels import Paths
from tests.kernels import oracle
from tests.kernels.cases import SEEDS, assert_same, call, forests, make_batch, randn


@settings(max_examples=15)
@given(
    forests(90),
    st.sampled_from([(1, 1, 64), (3, 3, 80), (2, 4, 128)]),
    st.sampled_from([torch.float32, torch.bfloat16]),
    SEEDS,
)
def test_the_path_s_rows_follow_the_prefix_and_nothing_else_changes(backend, trees, shape, dtype, seed):
    batch, (layers, kv_heads, size) = make_batch(trees), shape
    paths = [oracle.path_to(tree, random.Random(seed).randrange(len(tree))) for tree in trees]
    caches = randn(layers, 2, kv_heads, batch.tree_end, size, seed=seed).to(dtype)
    expected = caches.clone()
    for path, span in zip(paths, batch.spans, strict=True):
        root = span.kv_start + span.prefix_len
        expected[..., root : root + len(path), :] = caches[..., [root + node for node in path], :]
    call(backend, "compact", caches, batch, Paths.pack(paths, batch))
    assert_same(caches, expected)


def test_a_row_that_is_both_source_and_destination_is_read_first(backend):
    batch = make_batch([[-1, 0, 0, 2, 3]], [0])
    caches = torch.arange(-1.0, 5)[:, None].repeat(1, 2, 1, 1, 64)
    call(backend, "compact", caches, batch, Paths.pack([[0, 2, 3, 4]], batch))
    assert caches[0, 1, 0, 1:5, 63].tolist() == [0, 2, 3, 4]


def test_triton_refuses_caches_that_are_too_short(triton_backend):
    batch = make_batch([[-1, 0, 0]])
    with pytest.raises(ValueError, match="rows or more"):
        call(
            triton_backend,
            "compact",
            torch.zeros(1, 2, 1, batch.tree_end - 1, 64),
            batch,
            Paths.pack([[0, 2]], batch),
        )
