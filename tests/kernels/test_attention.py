import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from foretell.kernels import TreeBatch
from tests.kernels import oracle
from tests.kernels.cases import (
    CPU,
    SEEDS,
    Attention,
    Guards,
    assert_same,
    call,
    chain,
    forests,
    layout,
    moved,
    randn,
    random_tree,
)

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
HEADS = st.sampled_from([(1, 1), (2, 2), (3, 1), (4, 2), (7, 1)])
PREFIXES = st.lists(st.integers(0, 150), min_size=3, max_size=3)

# trees, prefixes, heads, KV heads, head size
AWKWARD = {
    "one node and no prefix": ([[-1]], [0], 1, 1, 64),
    "mixed batch": ([random_tree(11), [-1], chain(5)], [65, 130, 0], 6, 2, 64),
    "three ancestor words": ([random_tree(131), random_tree(3)], [31, 64], 1, 1, 64),
    "sign bit": ([[-1, *[0] * 63, 63, 64]], [1], 1, 1, 64),
    "groups that straddle tiles": ([random_tree(21)], [33], 7, 1, 128),
    "padded head": ([random_tree(6)], [40], 2, 2, 80),
}


def assert_close(actual, expected, dtype):
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(actual.cpu().double(), expected.double(), rtol=tolerance, atol=tolerance)


def key_bias(batch):
    """NaN outside the prefixes, and with the second key of each switched off."""
    bias = torch.full((batch.tree_end,), torch.nan)
    for _, _, start, prefix in batch.spans:
        bias[start : start + prefix] = randn(prefix, seed=start).masked_fill(
            torch.arange(prefix) == 1, -torch.inf
        )
    return bias


def compare_paths(triton_path, torch_path, case):
    cache = case.cache.clone()
    expected = torch_path.tree_attention(*case._replace(cache=cache))
    assert_close(call(triton_path, "tree_attention", *case), expected, cache.dtype)
    assert_same(case.cache, cache)


@settings(max_examples=20)
@given(forests(40), PREFIXES, HEADS, st.sampled_from([64, 128]), SEEDS)
@example([random_tree(131), chain(70)], [0, 257], (4, 2), 64, 0)
def test_each_node_sees_its_prefix_and_its_path(cpu_path, trees, prefixes, heads, size, seed):
    batch = layout(trees, prefixes[: len(trees)])
    case = Attention.random(batch, *heads, size, cache_dtype=cpu_path.cache_dtype, seed=seed)
    expected, written = oracle.tree_attention(*case)
    assert_close(call(cpu_path, "tree_attention", *case), expected, cpu_path.cache_dtype)
    assert_same(case.cache, written)


@settings(max_examples=15)
@given(forests(20), PREFIXES, HEADS, st.booleans())
def test_cross_attention_sees_the_prefix_alone(cpu_path, trees, prefixes, heads, biased):
    batch = layout(trees, [prefix + 1 for prefix in prefixes[: len(trees)]])
    q, _, _, cache, _ = Attention.random(batch, *heads, 64, cache_dtype=cpu_path.cache_dtype)
    bias = key_bias(batch) if biased else None
    expected = oracle.cross_attention(q, cache, batch, bias)
    assert_close(call(cpu_path, "cross_attention", q, cache, batch, bias), expected, cache.dtype)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("shape", AWKWARD)
def test_triton_matches_torch_on_awkward_shapes(triton_path, torch_path, shape, dtype):
    if dtype is torch.bfloat16 and triton_path.device.type == "cpu":
        pytest.skip("the interpreter cannot multiply bf16")
    trees, prefixes, *heads = AWKWARD[shape]
    compare_paths(triton_path, torch_path, Attention.random(layout(trees, prefixes), *heads, dtype))


@settings(max_examples=10)
@given(forests(70, 2), PREFIXES, HEADS, SEEDS)
def test_triton_matches_torch_on_random_trees(triton_path, torch_path, trees, prefixes, heads, seed):
    case = Attention.random(layout(trees, prefixes[: len(trees)]), *heads, 64, seed=seed)
    compare_paths(triton_path, torch_path, case)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("programs", [6, 100])
def test_a_small_batch_splits_its_prefix(triton_path, torch_path, launches, monkeypatch, programs, dtype):
    """The short request leaves most of its splits empty."""
    monkeypatch.setattr(triton_path, "programs", programs)
    batch = layout([random_tree(5), random_tree(3)], [515, 2])
    compare_paths(triton_path, torch_path, Attention.random(batch, 2, 1, 64, dtype))
    assert launches[0] == ("attend", (min(programs // 2, 8), 1, 2))
    assert launches[1][0] == "merge_splits"


@pytest.mark.parametrize(("programs", "biased"), [(1, False), (1, True), (100, True)])
def test_triton_cross_attention_matches_torch(triton_path, torch_path, monkeypatch, programs, biased):
    monkeypatch.setattr(triton_path, "programs", programs)
    q, _, _, cache, batch = Attention.random(layout([random_tree(9), [-1]], [150, 7]), 2, 2, 64)
    bias, before = key_bias(batch) if biased else None, cache.clone()
    actual = call(triton_path, "cross_attention", q, cache, batch, bias)
    assert_close(actual, torch_path.cross_attention(q, cache, batch, bias), torch.float32)
    assert_same(cache, before)


def check_private_cache(backend):
    """As a blockwise encoder calls it: strided queries, and a prefix that ends at the cache's last row."""
    batch = TreeBatch([range(-1, 34)], [5], [60], CPU)
    q, cache = randn(35, 3, 2, 64)[:, 0], randn(2, 2, 65, 64, seed=1).to(backend.cache_dtype)
    cache[:, :, :5] = torch.nan
    expected, guards = oracle.cross_attention(q, cache, batch, None), Guards()
    strided = guards.around(q[:, None].expand(-1, 3, -1, -1), backend.device)[:, 0]
    guarded = guards.around(cache, backend.device)
    assert_close(
        backend.cross_attention(strided, guarded, moved(batch, backend.device)), expected, cache.dtype
    )
    assert_same(guarded, cache)
    guards.check()


def test_a_long_chain_attends_to_a_small_private_cache(cpu_path):
    check_private_cache(cpu_path)


def test_a_long_chain_attends_to_a_small_private_cache_on_triton(triton_path):
    check_private_cache(triton_path)


def test_views_of_a_fused_projection_need_no_copy(backend):
    q, k, v, cache, batch = case = Attention.random(layout([random_tree(5)]), 4, 2, 64)
    views = torch.cat([q, k, v], 1).to(backend.device).split([4, 2, 2], 1)
    actual = backend.tree_attention(*views, cache.to(backend.device, copy=True), moved(batch, backend.device))
    assert_close(actual, oracle.tree_attention(*case)[0], torch.float32)


def test_batches_of_similar_size_share_a_launch_shape(triton_path, launches):
    for nodes, prefix in [(5, 130), (8, 256)]:
        call(
            triton_path, "tree_attention", *Attention.random(layout([random_tree(nodes)], [prefix]), 4, 1, 64)
        )
    assert len({grid for name, grid in launches if name == "attend"}) == 1


def test_triton_refuses_a_cache_whose_strides_would_overflow(triton_path):
    q, k, v, _, batch = Attention.random(layout([chain(3)]), 2, 2, 64)
    with pytest.raises(ValueError, match="fewer than"):
        triton_path.tree_attention(q, k, v, torch.empty(2, 2, 2**24, 64, device="meta"), batch)


def test_triton_refuses_what_it_would_overrun(triton_path):
    case = Attention.random(layout([chain(3)]), 4, 2, 64)
    for change, message in [
        ({"cache": case.cache[:, :, :-1]}, "do not fit"),
        ({"q": case.q[:, :3]}, "do not fit"),
        ({"cache": case.cache.half()}, "the cache must be"),
        ({"v": case.v[:2]}, "values must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(triton_path, "tree_attention", *case._replace(**change))
