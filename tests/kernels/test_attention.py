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
    batch_on,
    call,
    chain,
    forests,
    make_batch,
    randn,
    random_tree,
)

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
HEADS = st.sampled_from([(1, 1), (2, 2), (3, 1), (4, 2), (7, 1)])
PREFIXES = st.lists(st.integers(0, 150), min_size=3, max_size=3)

# trees, prefixes, heads, KV heads, head size
EDGE_CASES = {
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


def compare_backends(triton_backend, torch_backend, case):
    cache = case.cache.clone()
    expected = torch_backend.tree_attention(*case._replace(cache=cache))
    assert_close(call(triton_backend, "tree_attention", *case), expected, cache.dtype)
    assert_same(case.cache, cache)


@settings(max_examples=20)
@given(forests(40), PREFIXES, HEADS, st.sampled_from([64, 128, 96, 6]), SEEDS)
@example([random_tree(131), chain(70)], [0, 257], (4, 2), 64, 0)
@example([random_tree(9), chain(3)], [0, 37], (4, 2), 74, 0)
def test_each_node_sees_its_prefix_and_its_path(cpu_backend, trees, prefixes, heads, size, seed):
    batch = make_batch(trees, prefixes[: len(trees)])
    case = Attention.random(batch, *heads, size, cache_dtype=cpu_backend.cache_dtype, seed=seed)
    expected, written = oracle.tree_attention(*case)
    assert_close(call(cpu_backend, "tree_attention", *case), expected, cpu_backend.cache_dtype)
    assert_same(case.cache, written)


@settings(max_examples=15)
@given(forests(20), PREFIXES, HEADS, st.booleans())
def test_cross_attention_sees_the_prefix_alone(cpu_backend, trees, prefixes, heads, biased):
    batch = make_batch(trees, [prefix + 1 for prefix in prefixes[: len(trees)]])
    q, _, _, cache, _ = Attention.random(batch, *heads, 64, cache_dtype=cpu_backend.cache_dtype)
    bias = key_bias(batch) if biased else None
    expected = oracle.cross_attention(q, cache, batch, bias)
    assert_close(call(cpu_backend, "cross_attention", q, cache, batch, bias), expected, cache.dtype)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("shape", EDGE_CASES)
def test_triton_matches_torch_on_awkward_shapes(triton_backend, torch_backend, shape, dtype):
    if dtype is torch.bfloat16 and triton_backend.device.type == "cpu":
        pytest.skip("the interpreter cannot multiply bf16")
    trees, prefixes, *heads = EDGE_CASES[shape]
    compare_backends(
        triton_backend, torch_backend, Attention.random(make_batch(trees, prefixes), *heads, dtype)
    )


@settings(max_examples=10)
@given(forests(70, 2), PREFIXES, HEADS, SEEDS)
def test_triton_matches_torch_on_random_trees(triton_backend, torch_backend, trees, prefixes, heads, seed):
    case = Attention.random(make_batch(trees, prefixes[: len(trees)]), *heads, 64, seed=seed)
    compare_backends(triton_backend, torch_backend, case)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("programs", [6, 100])
def test_a_small_batch_splits_its_prefix(
    triton_backend, torch_backend, launches, monkeypatch, programs, dtype
):
    """The short request leaves most of its splits empty."""
    monkeypatch.setattr(triton_backend, "min_programs", programs)
    batch = make_batch([random_tree(5), random_tree(3)], [515, 2])
    compare_backends(triton_backend, torch_backend, Attention.random(batch, 2, 1, 64, dtype))
    assert launches[0] == ("attention_kernel", (min(programs // 2, 8), 1, 2))
    assert launches[1][0] == "merge_splits_kernel"


@pytest.mark.parametrize(("programs", "biased"), [(1, False), (1, True), (100, True)])
def test_triton_cross_attention_matches_torch(triton_backend, torch_backend, monkeypatch, programs, biased):
    monkeypatch.setattr(triton_backend, "min_programs", programs)
    q, _, _, cache, batch = Attention.random(make_batch([random_tree(9), [-1]], [150, 7]), 2, 2, 64)
    bias, before = key_bias(batch) if biased else None, cache.clone()
    actual = call(triton_backend, "cross_attention", q, cache, batch, bias)
    assert_close(actual, torch_backend.cross_attention(q, cache, batch, bias), torch.float32)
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
        backend.cross_attention(strided, guarded, batch_on(batch, backend.device)), expected, cache.dtype
    )
    assert_same(guarded, cache)
    guards.check()


def test_a_long_chain_attends_to_a_small_private_cache(cpu_backend):
    check_private_cache(cpu_backend)


def test_a_long_chain_attends_to_a_small_private_cache_on_triton(triton_backend):
    check_private_cache(triton_backend)


def test_views_of_a_fused_projection_need_no_copy(backend):
    q, k, v, cache, batch = case = Attention.random(make_batch([random_tree(5)]), 4, 2, 64)
    views = torch.cat([q, k, v], 1).to(backend.device).split([4, 2, 2], 1)
    actual = backend.tree_attention(
        *views, cache.to(backend.device, copy=True), batch_on(batch, backend.device)
    )
    assert_close(actual, oracle.tree_attention(*case)[0], torch.float32)


def test_batches_of_similar_size_share_a_launch_shape(triton_backend, launches):
    for nodes, prefix in [(5, 130), (8, 256)]:
        call(
            triton_backend,
            "tree_attention",
            *Attention.random(make_batch([random_tree(nodes)], [prefix]), 4, 1, 64),
        )
    assert len({grid for name, grid in launches if name == "attention_kernel"}) == 1


def test_triton_refuses_a_cache_whose_strides_would_overflow(triton_backend):
    q, k, v, _, batch = Attention.random(make_batch([chain(3)]), 2, 2, 64)
    with pytest.raises(ValueError, match="fewer than"):
        triton_backend.tree_attention(q, k, v, torch.empty(2, 2, 2**24, 64, device="meta"), batch)


def test_triton_refuses_what_it_would_overrun(triton_backend):
    case = Attention.random(make_batch([chain(3)]), 4, 2, 64)
    for change, message in [
        ({"cache": case.cache[:, :, :-1]}, "do not fit"),
        ({"q": case.q[:, :3]}, "do not fit"),
        ({"cache": case.cache.half()}, "the cache must be"),
        ({"v": case.v[:2]}, "values must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(triton_backend, "tree_attention", *case._replace(**change))


def dense_oracle(q, k, v):
    scores = torch.einsum("qhd,khd->hqk", q.double(), k.double()) / q.shape[2] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v.double()).flatten(1).float()


@pytest.mark.parametrize(
    ("length", "heads", "size"),
    [(1, 1, 64), (7, 2, 64), (65, 3, 128), (333, 2, 64), (150, 3, 72), (40, 2, 10)],
)
def test_dense_attention_matches_the_definition(cpu_backend, length, heads, size):
    torch.manual_seed(length)
    q, k, v = (torch.randn(length, 3, heads, size) * 1.5).unbind(1)
    torch.testing.assert_close(cpu_backend.dense_attention(q, k, v), dense_oracle(q, k, v), atol=1e-2, rtol=0)


@pytest.mark.parametrize("slope", [-1.0, -0.02, 0.02, 1.0])
def test_a_few_queries_attend_to_many_keys_whose_scores_rise_or_fall(cpu_backend, slope):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(50, 2, 64), torch.randn(400, 2, 2, 64).unbind(1)
    bias = slope * torch.arange(400.0)
    scores = torch.einsum("qhd,khd->hqk", q, k) / 8 + bias
    expected = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1)
    torch.testing.assert_close(cpu_backend.dense_attention(q, k, v, bias), expected, atol=5e-3, rtol=0)


def test_a_key_bias_of_log_n_stands_for_n_copies(cpu_backend):
    torch.manual_seed(0)
    q, k, v = torch.randn(20, 3, 2, 64).unbind(1)
    copies = torch.randint(1, 40, (20,))
    expected = dense_oracle(q, k.repeat_interleave(copies, 0), v.repeat_interleave(copies, 0))
    torch.testing.assert_close(
        cpu_backend.dense_attention(q, k, v, copies.log()), expected, atol=5e-3, rtol=0
    )


def test_dense_attention_s_largest_sums_do_not_overflow(cpu_backend):
    same = torch.full((1500, 1, 64), 3.0)
    torch.testing.assert_close(
        cpu_backend.dense_attention(same, same, same), same.flatten(1), atol=5e-3, rtol=0
    )
