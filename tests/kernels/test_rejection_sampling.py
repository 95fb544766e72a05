import random

import pytest
import torch
from hypothesis import given

from foretell.kernels import GroupTable, Sampling, rng
from foretell.kernels.torch import rejection_sampling
from tests.kernels import oracle
from tests.kernels.cases import (
    CPU,
    SEEDS,
    assert_same_decisions,
    call,
    chain,
    emitted,
    forests,
    group_table,
    ints,
    make_batch,
    random_tree,
    sampled_drafts,
    unpadded,
)


def samplings_for(batch, seed):
    limits = [{}, {"top_k": 20}, {}, {"top_p": 0.9}]
    return [Sampling(1.1, seed + request, **limits[request % 4]) for request in range(len(batch.spans))]


def reference_path(tree, logits, tokens, qs, sampling, prefix):
    """The textbook form, which normalises the residual after each rejection. Also returns the last one."""
    path = [0]
    while True:
        node, key = path[-1], rng.position_key(sampling.seed, prefix + len(path) - 1)
        p, q = oracle.distribution(logits[node], sampling), qs[node].double()
        for place, child in enumerate(n for n, parent in enumerate(tree) if parent == node):
            if rng.uniform(key, rng.AUX_COUNTER + 1 + place) < p[tokens[child]] / q[tokens[child]]:
                path.append(child)
                break
            p = (p - q).clamp_min(0) / (p - q).clamp_min(0).sum()
        else:
            return path, p


@given(forests(30), SEEDS)
def test_the_path_matches_the_textbook_rule(torch_backend, trees, seed):
    logits, tokens, batch, _ = sampled_drafts(trees, 50, seed)
    qs, samplings = (logits / 2).softmax(-1), samplings_for(batch, seed)
    accepted = torch_backend.accept_rejection(logits, tokens, batch, samplings, dict(enumerate(qs)))
    results = zip(
        trees, batch.spans, samplings, unpadded(accepted.paths), emitted(accepted, batch), strict=True
    )
    for tree, (first, _, _, prefix), sampling, path, output in results:
        expected, residual = reference_path(
            tree, logits[first:], tokens[first:], qs[first:], sampling, prefix
        )
        assert path == expected
        assert output[:-1] == [tokens[first + node] for node in path[1:]]
        assert residual[output[-1]] > 0
    torch.testing.assert_close(
        accepted.logprobs, logits.log_softmax(-1)[range(batch.num_nodes), accepted.picks]
    )


@pytest.mark.parametrize(("vocabulary", "closeness"), [(13, 0.3), (50, 1.0), (4200, 0.7)])
def test_triton_decides_as_torch_does(triton_backend, torch_backend, vocabulary, closeness):
    trees = [random_tree(9), [-1], chain(5), [-1, 0, 0, 0, 0, 1, 2, 3], [-1, 0, 0, 0]]
    logits, tokens, batch, draft_probs = sampled_drafts(trees, vocabulary, vocabulary, closeness)
    arguments = logits, tokens, batch, samplings_for(batch, 0), draft_probs
    assert_same_decisions(
        call(triton_backend, "accept_rejection", *arguments), torch_backend.accept_rejection(*arguments)
    )


def test_a_draft_from_the_target_itself_is_accepted_whole(backend):
    logits, tokens, batch, _ = sampled_drafts([chain(6)], 30, 0)
    accepted = call(
        backend,
        "accept_rejection",
        logits,
        tokens,
        batch,
        [Sampling(1.0)],
        dict(enumerate(logits.softmax(-1))),
    )
    assert unpadded(accepted.paths) == [list(range(6))]


def test_of_two_equal_draws_the_first_is_followed(backend):
    """Following whichever has the deeper accepted subtree would favour the tokens drafted below it."""
    logits = torch.tensor([[0.0, -torch.inf]] * 4)
    arguments = logits, ints([0, 0, 0, 0]), make_batch([[-1, 0, 0, 2]]), [Sampling(1.0)], {0: logits[0].exp()}
    assert unpadded(call(backend, "accept_rejection", *arguments).paths) == [[0, 1]]


def test_children_outside_the_vocabulary_are_passed_over(backend):
    logits = torch.tensor([[0.0, -torch.inf]] * 4)
    arguments = (
        logits,
        ints([9, 10**9, -5, 0]),
        make_batch([[-1, 0, 0, 0]]),
        [Sampling(1.0)],
        {0: logits[0].exp()},
    )
    assert unpadded(call(backend, "accept_rejection", *arguments).paths) == [[0, 3]]


def test_greedy_requests_and_misshapen_proposals_are_refused(backend):
    logits, tokens, batch, _ = sampled_drafts([chain(2)], 5, 0)
    with pytest.raises(ValueError, match="temperature above 0"):
        call(backend, "accept_rejection", logits, tokens, batch, [Sampling()], {})
    for draft_probs in ({0: torch.ones(4)}, {2: torch.ones(5)}, {0: torch.ones(5).half()}):
        with pytest.raises(ValueError, match=r"must be fp32 \[5\]"):
            call(backend, "accept_rejection", logits, tokens, batch, [Sampling(1.0)], draft_probs)


def random_groups(vocabulary, largest):
    rng = random.Random(vocabulary)
    return [rng.sample(range(vocabulary), rng.randint(0, largest)) for _ in range(12)]


def test_the_table_lists_each_token_s_groups_and_gives_ungrouped_tokens_their_own():
    table = group_table([[2, 0], [], [2, 3]], 5, CPU)
    token_groups = table.token_groups.tensor_split(table.token_offsets[1:-1].tolist())
    assert [part.tolist() for part in token_groups] == [[0], [3], [0, 2], [2], [4]]
    assert table.members.tolist() == [2, 0, 2, 3, 1, 4]
    assert table.weights.tolist() == [1, 1, 0.5, 1, 1]


@pytest.mark.parametrize(
    ("offsets", "members", "message"),
    [
        ([0, 3], [0, 1], "offsets"),
        ([0, 2, 1, 2], [0, 1], "offsets"),
        ([0, 2], [0, 5], "below 5"),
        ([0, 2], [1, 1], "twice"),
    ],
)
def test_a_malformed_table_is_refused(offsets, members, message):
    with pytest.raises(ValueError, match=message):
        GroupTable(ints(offsets), ints(members), 5)


@pytest.mark.parametrize(("vocabulary", "largest", "cap"), [(13, 4, 512), (50, 9, 2), (4200, 700, 512)])
def test_triton_accepts_the_groups_that_torch_accepts(
    triton_backend, torch_backend, monkeypatch, vocabulary, largest, cap
):
    monkeypatch.setattr(rejection_sampling, "MAX_THINNING_STEPS", cap)
    logits, tokens, batch, draft_probs = sampled_drafts(
        [chain(n) for n in (5, 1, 3, 4, 2, 4)], vocabulary, 1, 0.5
    )
    samplings = [Sampling(1.2, seed, top_k=10 * (seed == 2)) for seed in range(6)]
    arguments, lists = (logits, tokens, batch, samplings, draft_probs), random_groups(vocabulary, largest)
    expected = torch_backend.accept_groups(*arguments, group_table(lists, vocabulary, CPU))
    table = group_table(lists, vocabulary, triton_backend.device)
    assert_same_decisions(call(triton_backend, "accept_groups", *arguments, table), expected)
    assert 6 < expected.paths.lengths.sum() < batch.num_nodes  # some were accepted, and some rejected


def test_a_token_that_the_target_bans_passes_on_its_group_s_mass(backend):
    logits = torch.tensor([[0.0, -torch.inf, -torch.inf]] * 4)
    table, batch = group_table([[0, 1]], 3, backend.device), make_batch([chain(4)])
    accepted = call(backend, "accept_groups", logits, ints([0, 1, 1, 2]), batch, [Sampling(1.0)], {}, table)
    assert emitted(accepted, batch) == [[1, 1, 0]]


def test_thinning_ends_even_if_no_draw_can_pass(backend, monkeypatch):
    """q is above p everywhere, as rounding could make it."""
    monkeypatch.setattr(rejection_sampling, "MAX_THINNING_STEPS", 3)
    logits, table = torch.tensor([[0.0, -torch.inf]] * 2), group_table([], 2, backend.device)
    arguments = logits, ints([0, 1]), make_batch([chain(2)]), [Sampling(1.0)], {0: torch.ones(2)}, table
    accepted = call(backend, "accept_groups", *arguments)
    assert (unpadded(accepted.paths), accepted.picks[0]) == ([[0]], 0)


def test_a_branching_draft_or_another_vocabulary_is_refused(backend):
    for tree, vocabulary, message in [([-1, 0, 0], 5, "chains"), (chain(3), 6, "cover 5 tokens")]:
        logits, tokens, batch, _ = sampled_drafts([tree], 5, 0)
        table = group_table([], vocabulary, backend.device)
        with pytest.raises(ValueError, match=message):
            call(backend, "accept_groups", logits, tokens, batch, [Sampling(1.0)], {}, table)


def drawn_chains(vocabulary):
    batch, generator = (
        make_batch([chain(n) for n in (5, 1, 3, 4, 2, 4) * 8]),
        torch.Generator().manual_seed(0),
    )
    logits = 3 * torch.randn(batch.num_nodes, vocabulary + 3, generator=generator)[:, :vocabulary]
    logits[:, : vocabulary // 3] = -torch.inf
    qs = (logits + torch.randn(logits.shape, generator=generator)).softmax(-1)
    tokens = torch.multinomial(qs.roll(1, 0), 1, generator=generator)[:, 0].int()
    samplings = [Sampling(1.2, seed, top_k=(1, 7, 50, 10**12)[seed % 4]) for seed in range(len(batch.spans))]
    return logits, tokens, batch, samplings, dict(enumerate(qs))


@pytest.mark.parametrize("vocabulary", [5, 32, 1031])
def test_the_c_kernels_sample_and_accept_as_torch_does(cpu_backend, torch_backend, vocabulary):
    logits, _, batch, samplings, _ = arguments = drawn_chains(vocabulary)
    generator = random.Random(0)
    lists = [generator.sample(range(vocabulary), vocabulary // 3) for _ in range(4)]
    for method, more in (
        ("accept_rejection", ()),
        ("accept_groups", (group_table(lists, vocabulary, CPU),)),
    ):
        actual, expected = (getattr(path, method)(*arguments, *more) for path in (cpu_backend, torch_backend))
        assert_same_decisions(actual, expected)
        assert len(batch.spans) < expected.paths.lengths.sum() < batch.num_nodes
    actual, expected = (path.pick_tokens(logits, batch, samplings) for path in (cpu_backend, torch_backend))
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
