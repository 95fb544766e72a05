"""What the model-free drafters propose. That none changes the output is in test_exactness.py."""

from itertools import product
from math import prod

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from foretell.decoding.draft import MIN_PATH_PROB, ROOT, Draft, Verdict, grow_tree
from foretell.decoding.drafters.hypothesis import HypothesisDrafter
from foretell.decoding.drafters.jacobi import JacobiDrafter
from foretell.decoding.drafters.merged import MergedDrafter
from foretell.decoding.drafters.recycling import RecyclingDrafter, top_tokens
from foretell.decoding.drafters.suffix import SuffixAutomaton, SuffixDrafter


def path_probs(draft):
    """By path."""
    by_node = {ROOT: 1.0}
    for node, parent in enumerate(draft.parents):
        by_node[node] = by_node[parent] * draft.accept_probs[node]
    return {tuple(draft.path(node)): by_node[node] for node in range(len(draft))}


def chain(tokens, prob=0.5):
    return Draft(list(tokens), list(range(-1, len(tokens) - 1)), [prob] * len(tokens))


def verdict(draft, picks):
    """From a target that is sure of these picks."""
    path = [0]
    for node, (parent, token) in enumerate(zip(draft.parents, draft.tokens, strict=True)):
        if parent + 1 == path[-1] and token == picks[path[-1]]:
            path.append(node + 1)
    return Verdict(draft, path, picks, torch.eye(50)[picks] * 20, torch.zeros(len(picks), 1))


class Fixed:
    def __init__(self, draft):
        self.draft, self.verdicts = draft, 0

    def propose(self, tokens, limit):
        return self.draft

    def observe(self, verdict):
        self.verdicts += 1


@given(st.lists(st.floats(0, 0.5), min_size=1, max_size=3), st.integers(0, 12))
def test_grow_tree_takes_the_likeliest_paths(accept_probs, limit):
    draft = grow_tree(None, lambda _: [(token, o, None) for token, o in enumerate(accept_probs)], limit)
    everything = [prod(path) for depth in range(1, 7) for path in product(accept_probs, repeat=depth)]
    best = sorted((prob for prob in everything if prob >= MIN_PATH_PROB), reverse=True)[:limit]
    assert list(path_probs(draft).values()) == pytest.approx(best)


def test_a_nan_score_orphans_no_node():
    draft = grow_tree(None, lambda _: [(1, float("nan"), None), (2, 0.9, None)], 4)
    assert (draft.tokens, draft.parents) == ([2] * 4, [ROOT, 0, 1, 2])


@given(st.lists(st.integers(0, 2), min_size=1, max_size=25))
def test_the_automaton_counts_every_substring(tokens):
    index = SuffixAutomaton()
    for token in tokens:
        index.append(token)
    for length in range(1, 5):
        for wanted in product(range(3), repeat=length):
            state = 0
            for token in wanted:
                state = None if state is None else index.edges[state].get(token)
            count = sum(tuple(tokens[i : i + length]) == wanted for i in range(len(tokens)))
            assert (0 if state is None else index.counts[state]) == count


def test_suffix_prefers_the_longest_match_and_keeps_the_others():
    found = path_probs(SuffixDrafter().propose([9, 3, 7, 7, 1, 2, 3, 4, 5, 6, 8, 1, 2, 3], 20))
    assert found[(4,)] > found[(4, 5, 6)] > found[(7,)]


def test_suffix_offers_nothing_after_a_new_token_and_catches_up_after_a_pause():
    drafter = SuffixDrafter()
    assert not drafter.propose([1, 2, 3], 8)
    assert drafter.propose([1, 2, 3, 4, 5, 6, 4, 5], 2).tokens == [6, 4]


def test_suffix_follows_a_long_run_of_one_token():
    assert SuffixDrafter().propose([7] * 5000, 10).path(9) == [7] * 10


def test_recycling_learns_from_rejected_nodes_and_shares_nothing():
    drafter = RecyclingDrafter()
    drafter.observe(verdict(chain([20, 21]), picks=[5, 30, 20]))  # after 1 comes 5, so both are rejected
    drafter.observe(verdict(Draft(), picks=[21]))
    assert drafter.propose([1, 5, 21], 8).tokens == [20, 30]
    assert drafter.propose([1, 5, 21, 1], 8).tokens == [5, 21, 20, 30]
    assert not RecyclingDrafter().propose([1, 5, 21], 8)


def test_recycling_believes_the_accepted_twin():
    drafter, twins = RecyclingDrafter(), Draft([3, 4, 4], [ROOT, 0, ROOT], [0.5] * 3)
    drafter.observe(verdict(twins, picks=[4, 9, 11, 12]))
    assert drafter.propose([1, 4, 12], 8).tokens == []
    assert drafter.propose([1, 4, 12, 4], 8).tokens == [12]


@pytest.mark.parametrize("vocabulary", [5, 1024, 4096, 5003])
def test_top_tokens_is_topk(vocabulary):
    logits = torch.randn(3, vocabulary, generator=torch.Generator().manual_seed(0))
    logits[0, -1], logits[1, :5] = 9, torch.arange(10.0, 15.0)
    expected = logits.topk(min(8, vocabulary))
    torch.testing.assert_close(top_tokens(logits, 8), (expected.values, expected.indices))


def test_jacobi_guesses_the_last_pass_s_predictions():
    drafter = JacobiDrafter([10, 11, 12], prompt_length=1, block=4)
    first = drafter.propose([1], 8)
    assert first.tokens == [10, 11, 12, 12]
    drafter.observe(verdict(first, picks=[10, 21, 12, 23, 24]))
    second = drafter.propose([1, 10, 21], 8)
    assert second.tokens == [12, 23, 24, 24]
    assert second.accept_probs[0] > second.accept_probs[1], (
        "a guess that stood is likelier than one that changed"
    )


def test_jacobi_finds_its_chain_in_a_merged_tree():
    drafter = JacobiDrafter([10, 11], prompt_length=1, block=2)
    drafter.propose([1], 8)
    drafter.observe(verdict(Draft([40, 10, 41, 11], [ROOT, ROOT, 0, 1], [0.5] * 4), picks=[5, 6, 7, 8, 9]))
    assert drafter.propose([1, 5], 8).tokens == [7, 9]


@pytest.mark.parametrize(
    ("output", "rest"), [([1, 2], [3, 4]), ([1, 9], [3, 4]), ([1, 9], [2, 3, 4]), ([1, 3], [4, 5])]
)
def test_hypothesis_rejoins_after_a_changed_added_or_missing_token(output, rest):
    draft = HypothesisDrafter([1, 2, 3, 4, 5], prompt_length=1).propose([0, *output], 12)
    assert len(draft.match(rest)) == len(rest)


def test_merging_shares_paths_and_rewards_agreement():
    draft = MergedDrafter(Fixed(chain([1, 2])), Fixed(chain([1, 3]))).propose([0], 8)
    assert len(draft) == 3
    assert path_probs(draft) == pytest.approx({(1,): 0.75, (1, 2): 0.375, (1, 3): 0.375})


def test_merging_learns_which_member_to_believe():
    wrong, right = Fixed(chain([1], 0.9)), Fixed(chain([2], 0.4))
    drafter, firsts = MergedDrafter(wrong, right), []
    for _ in range(10):
        draft = drafter.propose([0], 1)
        firsts += draft.tokens
        drafter.observe(verdict(draft, picks=[2, 0]))
    assert (firsts[0], firsts[-1], wrong.verdicts, right.verdicts) == (1, 2, 10, 10)
