import math
import random

import pytest
import torch
from hypothesis import given, settings

from foretell.kernels import Sampling
from tests.kernels import oracle
from tests.kernels.cases import (
    SEEDS,
    assert_same_decisions,
    call,
    chain,
    emitted,
    forests,
    ints,
    make_batch,
    randn,
    unpadded,
)

BINS = range(1, 7)


def check_accept_exact(backend, trees, seed):
    """Two tokens only, so that paths are long and siblings often hold the same one."""
    batch, rng = make_batch(trees), random.Random(seed)
    tokens, picks = ([int(rng.random() < 0.85) for _ in range(batch.num_nodes)] for _ in range(2))
    paths = call(backend, "accept_exact", ints(tokens), ints(picks), batch)
    assert paths.nodes.shape == (len(trees), batch.max_depth + 1)
    assert unpadded(paths) == [
        oracle.best_path(tree, tokens[s.node_start :], picks[s.node_start :])
        for tree, s in zip(trees, batch.spans, strict=True)
    ]


@given(forests(150), SEEDS)
def test_exact_acceptance_finds_the_deepest_matching_path(torch_backend, trees, seed):
    check_accept_exact(torch_backend, trees, seed)


@settings(max_examples=15)
@given(forests(150), SEEDS)
def test_triton_finds_the_deepest_matching_path(triton_backend, trees, seed):
    check_accept_exact(triton_backend, trees, seed)


def random_case(trees, seed, temperature=0.0):
    batch, rng = make_batch(trees), random.Random(seed)
    tokens = ints(rng.choices(range(8), k=batch.num_nodes))
    tolerances = ints(rng.choices([0, 2, 4, 9], k=batch.num_nodes))
    return (
        randn(batch.num_nodes, 8, seed=seed),
        tokens,
        batch,
        [Sampling(temperature)] * len(trees),
        tolerances,
        BINS,
    )


def accept(backend, tree, tokens, picks, tolerances):
    batch, logits = make_batch([tree]), torch.eye(8)[picks]
    accepted = call(
        backend, "accept_tolerance", logits, ints(tokens), batch, [Sampling()], ints(tolerances), BINS
    )
    return emitted(accepted, batch)[0]


@given(forests(80), SEEDS)
def test_the_deepest_path_within_tolerance_is_emitted_as_drafted(torch_backend, trees, seed):
    logits, tokens, batch, _, tolerances, _ = case = random_case(trees, seed)
    accepted = torch_backend.accept_tolerance(*case)
    results = zip(trees, batch.spans, unpadded(accepted.paths), emitted(accepted, batch), strict=True)
    for tree, (first, *_), path, output in results:

        def error(node, token, pick, allowed=tolerances[first:]):
            limit = allowed[node] if token in BINS and pick in BINS else 0
            return abs(token - pick) if abs(token - pick) <= limit else math.inf

        drafted, picks = tokens[first:].tolist(), logits[first:].argmax(-1).tolist()
        assert path == oracle.best_path(tree, drafted, picks, error)
        assert output == [*(drafted[node] for node in path[1:]), picks[path[-1]]]
    torch.testing.assert_close(
        accepted.logprobs, logits.log_softmax(-1)[range(batch.num_nodes), accepted.picks]
    )


@settings(max_examples=8)
@given(forests(14, 2), SEEDS)
def test_triton_decides_as_torch_does(triton_backend, torch_backend, trees, seed):
    case = random_case(trees, seed, temperature=seed % 2)
    assert_same_decisions(
        call(triton_backend, "accept_tolerance", *case), torch_backend.accept_tolerance(*case)
    )


def test_tolerance_zero_is_exact(backend):
    assert accept(backend, chain(4), [0, 3, 4, 4], [3, 5, 5, 1], [0, 0, 1, 0]) == [3, 4, 5]


def test_a_token_beside_the_bins_is_not_near_them(backend):
    assert accept(backend, chain(2), [0, 6], [7, 1], [9, 9]) == [7]
    assert accept(backend, chain(2), [0, 0], [1, 1], [9, 9]) == [1]


def test_the_nearer_of_two_siblings_wins(backend):
    assert accept(backend, [-1, 0, 0], [0, 1, 4], [3, 5, 6], [2, 2, 2]) == [4, 6]


def test_bins_beyond_the_vocabulary_are_refused(backend):
    with pytest.raises(ValueError, match="below 8"):
        call(backend, "accept_tolerance", *random_case([chain(2)], 0)[:-1], range(4, 9))
