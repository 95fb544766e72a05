import pytest
import torch
from hypothesis import given

from foretell.kernels import Sampling, noise
from tests.kernels import oracle
from tests.kernels.cases import (
    SEEDS,
    assert_same_decisions,
    call,
    chain,
    emitted,
    forests,
    ints,
    layout,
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
        node, key = path[-1], noise.key(sampling.seed, prefix + len(path) - 1)
        p, q = oracle.distribution(logits[node], sampling), qs[node].double()
        for place, child in enumerate(n for n, parent in enumerate(tree) if parent == node):
            if noise.uniform(key, noise.SPARE + 1 + place) < p[tokens[child]] / q[tokens[child]]:
                path.append(child)
                break
            p = (p - q).clamp_min(0) / (p - q).clamp_min(0).sum()
        else:
            return path, p


@given(forests(30), SEEDS)
def test_the_walk_matches_the_textbook_rule(torch_path, trees, seed):
    logits, tokens, batch, _ = sampled_drafts(trees, 50, seed)
    qs, samplings = (logits / 2).softmax(-1), samplings_for(batch, seed)
    accepted = torch_path.accept_rejection(logits, tokens, batch, samplings, dict(enumerate(qs)))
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
    torch.testing.assert_close(accepted.logprobs, logits.log_softmax(-1)[range(batch.nodes), accepted.picks])


@pytest.mark.parametrize(("vocabulary", "closeness"), [(13, 0.3), (50, 1.0), (4200, 0.7)])
def test_triton_decides_as_torch_does(triton_path, torch_path, vocabulary, closeness):
    trees = [random_tree(9), [-1], chain(5), [-1, 0, 0, 0, 0, 1, 2, 3], [-1, 0, 0, 0]]
    logits, tokens, batch, proposals = sampled_drafts(trees, vocabulary, vocabulary, closeness)
    arguments = logits, tokens, batch, samplings_for(batch, 0), proposals
    assert_same_decisions(
        call(triton_path, "accept_rejection", *arguments), torch_path.accept_rejection(*arguments)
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
    arguments = logits, ints([0, 0, 0, 0]), layout([[-1, 0, 0, 2]]), [Sampling(1.0)], {0: logits[0].exp()}
    assert unpadded(call(backend, "accept_rejection", *arguments).paths) == [[0, 1]]


def test_children_outside_the_vocabulary_are_passed_over(backend):
    logits = torch.tensor([[0.0, -torch.inf]] * 4)
    arguments = (
        logits,
        ints([9, 10**9, -5, 0]),
        layout([[-1, 0, 0, 0]]),
        [Sampling(1.0)],
        {0: logits[0].exp()},
    )
    assert unpadded(call(backend, "accept_rejection", *arguments).paths) == [[0, 3]]


def test_greedy_requests_and_misshapen_proposals_are_refused(backend):
    logits, tokens, batch, _ = sampled_drafts([chain(2)], 5, 0)
    with pytest.raises(ValueError, match="temperature above 0"):
        call(backend, "accept_rejection", logits, tokens, batch, [Sampling()], {})
    for proposals in ({0: torch.ones(4)}, {2: torch.ones(5)}, {0: torch.ones(5).half()}):
        with pytest.raises(ValueError, match=r"must be fp32 \[5\]"):
            call(backend, "accept_rejection", logits, tokens, batch, [Sampling(1.0)], proposals)
