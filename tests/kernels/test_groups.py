import random

import pytest
import torch

from foretell.kernels import GroupTable, Sampling, groups
from tests.kernels.cases import (
    CPU,
    assert_same_decisions,
    call,
    chain,
    emitted,
    ints,
    layout,
    sampled_drafts,
    unpadded,
)


def random_groups(vocabulary, largest):
    rng = random.Random(vocabulary)
    return [rng.sample(range(vocabulary), rng.randint(0, largest)) for _ in range(12)]


def test_the_table_lists_each_token_s_groups_and_gives_strays_their_own():
    table = GroupTable.from_lists([[2, 0], [], [2, 3]], 5, CPU)
    owners = table.owners.tensor_split(table.owner_offsets[1:-1].tolist())
    assert [part.tolist() for part in owners] == [[0], [3], [0, 2], [2], [4]]
    assert table.members.tolist() == [2, 0, 2, 3, 1, 4]
    assert table.shares.tolist() == [1, 1, 0.5, 1, 1]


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
def test_triton_decides_as_torch_does(triton_path, torch_path, monkeypatch, vocabulary, largest, cap):
    monkeypatch.setattr(groups, "MAX_THINNING", cap)
    logits, tokens, batch, proposals = sampled_drafts(
        [chain(n) for n in (5, 1, 3, 4, 2, 4)], vocabulary, 1, 0.5
    )
    samplings = [Sampling(1.2, seed, top_k=10 * (seed == 2)) for seed in range(6)]
    arguments, lists = (logits, tokens, batch, samplings, proposals), random_groups(vocabulary, largest)
    expected = torch_path.accept_groups(*arguments, GroupTable.from_lists(lists, vocabulary, CPU))
    table = GroupTable.from_lists(lists, vocabulary, triton_path.device)
    assert_same_decisions(call(triton_path, "accept_groups", *arguments, table), expected)
    assert 6 < expected.paths.lengths.sum() < batch.nodes  # some were accepted, and some rejected


def test_a_token_that_the_target_bans_passes_on_its_group_s_mass(backend):
    logits = torch.tensor([[0.0, -torch.inf, -torch.inf]] * 4)
    table, batch = GroupTable.from_lists([[0, 1]], 3, backend.device), layout([chain(4)])
    accepted = call(backend, "accept_groups", logits, ints([0, 1, 1, 2]), batch, [Sampling(1.0)], {}, table)
    assert emitted(accepted, batch) == [[1, 1, 0]]


def test_thinning_ends_even_if_no_draw_can_pass(backend, monkeypatch):
    """q is above p everywhere, as rounding could make it."""
    monkeypatch.setattr(groups, "MAX_THINNING", 3)
    logits, table = torch.tensor([[0.0, -torch.inf]] * 2), GroupTable.from_lists([], 2, backend.device)
    arguments = logits, ints([0, 1]), layout([chain(2)]), [Sampling(1.0)], {0: torch.ones(2)}, table
    accepted = call(backend, "accept_groups", *arguments)
    assert (unpadded(accepted.paths), accepted.picks[0]) == ([[0]], 0)


def test_a_branching_draft_or_another_vocabulary_is_refused(backend):
    for tree, vocabulary, message in [([-1, 0, 0], 5, "chains"), (chain(3), 6, "cover 5 tokens")]:
        logits, tokens, batch, _ = sampled_drafts([tree], 5, 0)
        table = GroupTable.from_lists([], vocabulary, backend.device)
        with pytest.raises(ValueError, match=message):
            call(backend, "accept_groups", logits, tokens, batch, [Sampling(1.0)], {}, table)
