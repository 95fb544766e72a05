import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from foretell.api.errors import OptionError
from foretell.kernels import Sampling, rng
from tests.kernels import oracle
from tests.kernels.cases import (
    CPU,
    SEEDS,
    batch_on,
    call,
    chain,
    make_batch,
    randn,
    random_tree,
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


@pytest.mark.parametrize("vocabulary", [1, 17, 4099])
def test_greedy_picks_the_first_best_token(cpu_backend, vocabulary):
    logits = (2 * randn(6, vocabulary)).round()
    picks, logprobs = call(cpu_backend, "pick_tokens", logits, make_batch([random_tree(6)]), [Sampling()])
    assert picks.tolist() == [row.index(max(row)) for row in logits.tolist()]
    torch.testing.assert_close(logprobs, logits.double().log_softmax(-1).amax(-1).float())


@given(SEEDS, st.sampled_from([0, 1, 7, 600, 10**6]), st.sampled_from([1e-9, 0.31, 0.93, 1.0]), st.booleans())
def test_top_k_and_top_p_match_a_sort(seed, top_k, top_p, ties):
    logits, sampling = randn(2, 700, seed=seed), Sampling(0.8, top_k=top_k, top_p=top_p)
    logits = logits.round() if ties else logits
    expected = torch.stack([oracle.distribution(row, sampling) for row in logits])
    torch.testing.assert_close(sampling.probs(logits).double(), expected, rtol=1e-4, atol=0)


def test_a_node_draws_what_plain_decoding_draws_at_its_position(torch_backend):
    tree, sampling = random_tree(12), Sampling(1.0, seed=9, top_k=50)
    logits = randn(15, 300)
    picks, _ = torch_backend.pick_tokens(
        logits, make_batch([chain(3), tree], [0, 20]), [Sampling(1.0), sampling]
    )
    for node in range(12):
        alone = make_batch([[-1]], [20 + len(oracle.path_to(tree, node)) - 1])
        assert picks[3 + node] == torch_backend.pick_tokens(logits[3 + node, None], alone, [sampling])[0]


@pytest.mark.parametrize(
    ("vocabulary", "dtype"),
    [(1, torch.float32), (97, torch.float16), (2049, torch.bfloat16), (4500, torch.float32)],
    ids=str,
)
def test_triton_draws_the_tokens_that_torch_draws(triton_backend, torch_backend, vocabulary, dtype):
    batch = make_batch([random_tree(2 + request % 2, request) for request in range(len(SAMPLINGS))])
    logits = (2 * randn(batch.num_nodes, vocabulary) - 3).to(dtype)
    logits[::2, 1:2048:2] = -torch.inf
    logits[1, : min(vocabulary - 1, 2048)] = -torch.inf  # a whole block of the vocabulary
    picks, logprobs = call(triton_backend, "pick_tokens", logits, batch, SAMPLINGS)
    expected_picks, expected_logprobs = torch_backend.pick_tokens(logits, batch, SAMPLINGS)
    assert picks.tolist() == expected_picks.tolist()
    torch.testing.assert_close(logprobs.cpu(), expected_logprobs, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_triton_s_top_k_and_top_p_match_a_sort(triton_backend, dtype):
    from foretell.kernels.triton import sampling as kernels

    limits = [(1, 1.0), (7, 1.0), (2090, 1.0), (0, 1e-9), (0, 0.31), (0, 0.93), (50, 0.7)]
    samplings = [Sampling(0.8, top_k=top_k, top_p=top_p) for top_k, top_p in limits]
    logits, batch = (2 * randn(len(limits), 2100) - 4).to(dtype), make_batch([[-1]] * len(limits))
    logits[:, :20] = -torch.inf
    *_, stats = kernels.sample(
        logits.to(triton_backend.device), batch_on(batch, triton_backend.device), samplings
    )
    for row, cutoff, sampling in zip(
        logits.float(), stats[:, kernels.CUTOFF.value].cpu(), samplings, strict=True
    ):
        assert torch.equal((row >= cutoff) & row.isfinite(), oracle.distribution(row, sampling) > 0)


def test_ties_across_blocks_go_to_the_first_token(backend):
    logits = torch.zeros(1, 5000)
    logits[0, [2500, 2501, 4999]] = 1
    assert call(backend, "pick_tokens", logits, make_batch([[-1]]), [Sampling()])[0].tolist() == [2500]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, under the interpreter
@pytest.mark.parametrize("value", [torch.nan, -torch.inf, torch.inf])
def test_broken_logits_still_give_a_token_of_the_vocabulary(backend, value):
    samplings = [Sampling(), Sampling(1.0, top_k=3, top_p=0.5)]
    picks, _ = call(backend, "pick_tokens", torch.full((2, 50), value), make_batch([[-1], [-1]]), samplings)
    assert all(0 <= pick < 50 for pick in picks.tolist())


def test_noise_is_gumbel_and_unrelated_between_positions_and_seeds():
    rows = torch.stack([rng.gumbel(rng.position_key(s, p), 50_000, CPU) for s, p in [(0, 0), (0, 1), (1, 0)]])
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


@pytest.mark.parametrize("key", range(0, 2**32, 2**29 - 1))
def test_a_draw_keeps_the_tokens_that_tie_with_the_last(cpu_backend, torch_backend, key):
    logits, sampling = randn(1, 100, seed=key % 99).round(), Sampling(0.7, top_k=9)
    (token, q), (expected, expected_q) = (
        path.draw(logits, sampling, key) for path in (cpu_backend, torch_backend)
    )
    assert token == expected
    torch.testing.assert_close(q, expected_q)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, torch.inf])
def test_logits_that_are_not_finite_give_a_token_and_show_in_its_log_probability(cpu_backend, value):
    picks, logprobs = cpu_backend.pick_tokens(
        torch.full((1, 40), value), make_batch([chain(1)]), [Sampling(1.0, top_k=4)]
    )
    assert 0 <= picks.item() < 40
    assert not logprobs.isfinite().any()
