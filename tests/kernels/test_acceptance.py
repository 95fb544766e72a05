import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from foretell.api.errors import OptionError
from foretell.kernels import Sampling, noise
from tests.kernels import oracle
from tests.kernels.cases import (
    CPU,
    SEEDS,
    call,
    chain,
    forests,
    ints,
    layout,
    moved,
    randn,
    random_tree,
    unpadded,
)

SAMPLINGS = [
    Sampling(),
    Sampling(0.7, seed=1),
    Sampling(1.5, seed=2**40, top_k=5),
    Sampling(1.0, seed=-3, top_p=0.8),
    Sampling(2.0, seed=4, top_k=40, top_p=0.6),
    Sampling(0.01, seed=5, top_k=10**6),
    Sampling(0.0, top_k=3, top_p=0.5),
]


def check_walk(backend, trees, seed):
    """Two tokens only, so that paths are long and siblings often hold the same one."""
    batch, rng = layout(trees), random.Random(seed)
    tokens, picks = ([int(rng.random() < 0.85) for _ in range(batch.nodes)] for _ in range(2))
    paths = call(backend, "accept_exact", ints(tokens), ints(picks), batch)
    assert paths.nodes.shape == (len(trees), batch.max_depth + 1)
    assert unpadded(paths) == [
        oracle.best_path(tree, tokens[s.first :], picks[s.first :])
        for tree, s in zip(trees, batch.spans, strict=True)
    ]


@given(forests(150), SEEDS)
def test_the_walk_finds_the_deepest_matching_path(torch_path, trees, seed):
    check_walk(torch_path, trees, seed)


@settings(max_examples=15)
@given(forests(150), SEEDS)
def test_the_triton_walk_finds_it_too(triton_path, trees, seed):
    check_walk(triton_path, trees, seed)


@pytest.mark.parametrize("vocabulary", [1, 17, 4099])
def test_greedy_picks_the_first_best_token(cpu_path, vocabulary):
    logits = (2 * randn(6, vocabulary)).round()
    picks, logprobs = call(cpu_path, "pick_tokens", logits, layout([random_tree(6)]), [Sampling()])
    assert picks.tolist() == [row.index(max(row)) for row in logits.tolist()]
    torch.testing.assert_close(logprobs, logits.double().log_softmax(-1).amax(-1).float())


@given(SEEDS, st.sampled_from([0, 1, 7, 600, 10**6]), st.sampled_from([1e-9, 0.31, 0.93, 1.0]), st.booleans())
def test_truncation_matches_a_sort(seed, top_k, top_p, ties):
    logits, sampling = randn(2, 700, seed=seed), Sampling(0.8, top_k=top_k, top_p=top_p)
    logits = logits.round() if ties else logits
    expected = torch.stack([oracle.distribution(row, sampling) for row in logits])
    torch.testing.assert_close(sampling.distribution(logits).double(), expected, rtol=1e-4, atol=0)


def test_a_node_draws_what_plain_decoding_draws_at_its_position(torch_path):
    tree, sampling = random_tree(12), Sampling(1.0, seed=9, top_k=50)
    logits = randn(15, 300)
    picks, _ = torch_path.pick_tokens(logits, layout([chain(3), tree], [0, 20]), [Sampling(1.0), sampling])
    for node in range(12):
        alone = layout([[-1]], [20 + len(oracle.lineage(tree, node)) - 1])
        assert picks[3 + node] == torch_path.pick_tokens(logits[3 + node, None], alone, [sampling])[0]


@pytest.mark.parametrize(
    ("vocabulary", "dtype"),
    [(1, torch.float32), (97, torch.float16), (2049, torch.bfloat16), (4500, torch.float32)],
    ids=str,
)
def test_triton_draws_the_tokens_that_torch_draws(triton_path, torch_path, vocabulary, dtype):
    batch = layout([random_tree(2 + request % 2, request) for request in range(len(SAMPLINGS))])
    logits = (2 * randn(batch.nodes, vocabulary) - 3).to(dtype)
    logits[::2, 1:2048:2] = -torch.inf
    logits[1, : min(vocabulary - 1, 2048)] = -torch.inf  # a whole slice
    picks, logprobs = call(triton_path, "pick_tokens", logits, batch, SAMPLINGS)
    expected_picks, expected_logprobs = torch_path.pick_tokens(logits, batch, SAMPLINGS)
    assert picks.tolist() == expected_picks.tolist()
    torch.testing.assert_close(logprobs.cpu(), expected_logprobs, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_triton_cuts_where_a_sort_would(triton_path, dtype):
    from foretell.kernels.triton import acceptance, summary

    limits = [(1, 1.0), (7, 1.0), (2090, 1.0), (0, 1e-9), (0, 0.31), (0, 0.93), (50, 0.7)]
    samplings = [Sampling(0.8, top_k=top_k, top_p=top_p) for top_k, top_p in limits]
    logits, batch = (2 * randn(len(limits), 2100) - 4).to(dtype), layout([[-1]] * len(limits))
    logits[:, :20] = -torch.inf
    *_, summaries = acceptance.summarize(
        logits.to(triton_path.device), moved(batch, triton_path.device), samplings
    )
    for row, cutoff, sampling in zip(
        logits.float(), summaries[:, summary.CUTOFF.value].cpu(), samplings, strict=True
    ):
        assert torch.equal((row >= cutoff) & row.isfinite(), oracle.distribution(row, sampling) > 0)


def test_ties_across_slices_go_to_the_first_token(backend):
    logits = torch.zeros(1, 5000)
    logits[0, [2500, 2501, 4999]] = 1
    assert call(backend, "pick_tokens", logits, layout([[-1]]), [Sampling()])[0].tolist() == [2500]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, under the interpreter
@pytest.mark.parametrize("value", [torch.nan, -torch.inf, torch.inf])
def test_broken_logits_still_give_a_token_of_the_vocabulary(backend, value):
    samplings = [Sampling(), Sampling(1.0, top_k=3, top_p=0.5)]
    picks, _ = call(backend, "pick_tokens", torch.full((2, 50), value), layout([[-1], [-1]]), samplings)
    assert all(0 <= pick < 50 for pick in picks.tolist())


def test_noise_is_gumbel_and_unrelated_between_positions_and_seeds():
    rows = torch.stack([noise.gumbel(noise.key(s, p), 50_000, CPU) for s, p in [(0, 0), (0, 1), (1, 0)]])
    cells = (rows.double().neg().exp().neg().exp() * 5).long()  # fifths of the distribution
    for a, b in [(cells[0], cells[1]), (cells[1], cells[2]), (cells[0, ::2], cells[0, 1::2])]:
        assert oracle.chi_square((5 * a + b).tolist(), torch.full((25,), 1 / 25)) > 1e-3


@pytest.mark.parametrize(
    "options",
    [
        *({"temperature": value} for value in (-1.0, 1e-40, torch.nan, torch.inf)),
        *({"top_p": value} for value in (0.0, 1.1, torch.nan)),
        *({"top_k": value} for value in (-1, 2.5)),
        {"seed": 0.5},
    ],
    ids=str,
)
def test_bad_sampling_is_refused_by_name(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        Sampling(**options)


@pytest.mark.gpu
@pytest.mark.parametrize("triton_path", ["gpu"], indirect=True)
def test_acceptance_and_compaction_never_wait_for_the_device(triton_path):
    device = triton_path.device
    batch = layout([random_tree(9)] * len(SAMPLINGS), device=device)
    logits, tokens = randn(batch.nodes, 5000).to(device), ints([0] * batch.nodes).to(device)
    caches = torch.zeros(2, 2, 2, batch.tree_end, 64, device=device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        paths = triton_path.accept_exact(tokens, triton_path.pick_tokens(logits, batch, SAMPLINGS)[0], batch)
        triton_path.compact(caches, batch, paths)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(path[0] == 0 for path in unpadded(paths))
