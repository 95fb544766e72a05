"""Bugs that were reported in other tree verifiers, each as a test of ours.

A ninth, a draft model's KV rows not following the selected parents, is in decoding/test_model_drafter.py.
"""

import math

import pytest
import torch

from foretell.api.errors import OptionError
from foretell.decoding.draft import ROOT, Draft
from foretell.decoding.generation import Generation
from foretell.kernels import Paths, Sampling, TreeBatch, rng
from foretell.models.checkpoint import Checkpoint
from foretell.models.llama import Llama
from tests.kernels import oracle
from tests.kernels.cases import (
    CPU,
    Attention,
    call,
    chain,
    emitted,
    group_table,
    ints,
    make_batch,
    random_tree,
    unpadded,
)
from tests.kernels.decoding import BranchingDrafter, decode, loop_for
from tests.tiny_llama import write_tiny_llama

MASK = 2**32 - 1


def unmix(x):
    """The inverse of the hash's mixer."""
    x = (x ^ x >> 16) * pow(rng.MURMUR_MULTIPLIERS[1], -1, 2**32) & MASK
    x = (x ^ x >> 13 ^ x >> 26) * pow(rng.MURMUR_MULTIPLIERS[0], -1, 2**32) & MASK
    return x ^ x >> 16


def key_that_gives(bits, counter):
    key = unmix(bits) ^ unmix(rng.random_bits(0, counter))
    assert rng.random_bits(key, counter) == bits
    return key


@pytest.mark.parametrize("rule", ["gumbel 0", "gumbel 1", "rejection", "groups"])
def test_a_uniform_of_zero_does_not_accept_an_impossible_token(backend, monkeypatch, rule):
    """SGLang issue 35771. The key makes the random number that decides on token 1 an extreme one."""
    zero = key_that_gives(0, rng.AUX_COUNTER + 1)
    keys = {
        "gumbel 0": key_that_gives(0, 1),
        "gumbel 1": key_that_gives(MASK, 0),
        "rejection": zero,
        "groups": key_that_gives(zero, rng.AUX_COUNTER),
    }
    monkeypatch.setattr(rng, "position_key", lambda seed, position: keys[rule])
    logits, batch, samplings = torch.tensor([[0.0, -torch.inf]] * 2), make_batch([chain(2)]), [Sampling(1.0)]
    if rule.startswith("gumbel"):
        assert call(backend, "pick_tokens", logits, batch, samplings)[0].tolist() == [0, 0]
        assert rng.gumbel(keys[rule], 2, CPU).isfinite().all()
    else:
        table = [group_table([], 2, backend.device)] if rule == "groups" else []
        arguments = logits, ints([0, 1]), batch, samplings, {0: torch.tensor([0.5, 0.5])}, *table
        assert emitted(call(backend, f"accept_{rule}", *arguments), batch) == [[0]]


def test_scattered_accepted_rows_are_not_taken_as_a_dense_prefix(backend, tmp_path):
    """SGLang pull 15360. After drafted decoding, the cache is what plain decoding leaves."""
    model = Llama(Checkpoint(write_tiny_llama(tmp_path)), backend, 40)
    states = model.reserve(20), model.reserve(20)
    (plain,) = decode(model, states[:1], [[1, 2]], [Sampling()], max_tokens=4)
    (drafted,) = decode(model, states[1:], [[1, 2]], [Sampling()], [plain], max_tokens=4)
    assert drafted.drafter.paths == [[0, 2, 4, 6]]
    expected, actual = (model.pool.tensor.narrow(3, s.cache.start, s.cache.length) for s in states)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_path_width_is_not_confused_with_node_count(backend):
    """SGLang pull 26866. Requests of 7, 2 and 4 nodes have paths 3 wide, and each has its own last pick."""
    batch = make_batch([[-1, 0, 0, 0, 0, 0, 5], [-1, 0], [-1, 0, 0, 0]])
    tokens = ints([0, 1, 2, 3, 4, 20, 25, 0, 1, 0, 1, 2, 29])
    picks = torch.arange(20, 33, dtype=torch.int32)
    assert unpadded(call(backend, "accept_exact", tokens, picks, batch)) == [[0, 5, 6], [0], [0, 3]]
    arguments = 99 * torch.eye(33)[picks], tokens, batch, [Sampling(1.0)] * 3, {}
    assert emitted(call(backend, "accept_rejection", *arguments), batch) == [[20, 25, 26], [27], [29, 32]]


def test_nan_draft_scores_orphan_no_node_and_cycles_are_refused(torch_backend, tmp_path):
    """SGLang issue 7477 and pull 36201. A tree is checked before any kernel climbs it."""

    class Unsure(BranchingDrafter):
        def propose(self, tokens, limit):
            draft = Draft()
            draft.add(3, draft.add(2, ROOT, math.nan), 1.0)
            draft.add(4, draft.add(self.answer[len(tokens)], ROOT, math.inf), math.nan)
            return draft

    model = Llama(Checkpoint(write_tiny_llama(tmp_path)), torch_backend, 40)
    (plain,) = decode(model, [model.reserve(20)], [[1]], [Sampling()])
    drafted = Generation(state=model.reserve(20), prompt=[1], max_tokens=9, drafter=Unsure(plain.tokens))
    loop_for(model).run(drafted)
    assert (drafted.output, drafted.drafter.paths[0]) == (plain.output, [0, 1])
    for tree in ([-1, 1], [-1, 2, 1], [-1, -1], [0]):
        with pytest.raises(ValueError, match="not a tree"):
            TreeBatch([tree], [0], [0], CPU)


def check_temperature_counts(backend):
    logits, batch = torch.tensor([[0.1, 0, 0, 0]] * 16), make_batch([chain(4), chain(12)])
    picks = call(backend, "pick_tokens", logits, batch, [Sampling(), Sampling(1.0)])[0].tolist()
    assert set(picks[:4]) == {0} and len(set(picks[4:])) > 2


def test_no_cpu_path_samples_greedily_whatever_the_temperature(cpu_backend):
    """SGLang pull 31214, in its ROCm fallback. Our analogue is the C back end, which has a greedy kernel."""
    check_temperature_counts(cpu_backend)


def test_triton_does_not_sample_greedily_whatever_the_temperature(triton_backend):
    check_temperature_counts(triton_backend)


def test_the_kv_move_is_one_launch_for_all_layers_and_requests(triton_backend, launches):
    """SGLang pull 40734, where it was a large share of a step. The benchmark measures that share."""
    batch = make_batch([[-1, 0, 0, 2]] * 3)
    call(
        triton_backend,
        "compact",
        torch.zeros(12, 2, 2, batch.tree_end, 64),
        batch,
        Paths.pack([[0, 2, 3]] * 3, batch),
    )
    assert launches == [("kv_compaction_kernel", (3, 3))]


@pytest.mark.parametrize("nodes", [1, 17, 33, 65])
def test_padded_tiles_do_not_read_past_the_mask(backend, nodes):
    """FlashInfer issue 1005. Each size is one past a tile, and all that lies beyond it is NaN or set bits."""
    case = Attention.random(make_batch([random_tree(nodes)], [nodes]), 1, 1, 64)
    expected, _ = oracle.tree_attention(*case)
    torch.testing.assert_close(
        call(backend, "tree_attention", *case).cpu(), expected.float(), rtol=2e-5, atol=2e-5
    )


def test_a_window_under_a_draft_mask_follows_depth_not_slot(torch_backend, tmp_path):
    """FlashInfer pull 4137. We have no sliding window, and refuse a request that would need one.

    What a window would be measured from is each node's position, which must be its depth and not its slot.
    """
    assert make_batch([[-1, 0, 0, 0, 1], [-1, 0]], [10, 4]).positions.tolist() == [10, 11, 11, 11, 12, 4, 5]
    folder = write_tiny_llama(
        tmp_path, model_type="qwen2", sliding_window=16, use_sliding_window=True, max_window_layers=0
    )
    with pytest.raises(OptionError, match="sliding window"):
        Llama(Checkpoint(folder), torch_backend, 40).reserve(17)
