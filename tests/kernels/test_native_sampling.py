"""The C path of sampling decides as the torch path does, whose distributions have their own tests."""

import random

import pytest
import torch

from foretell.kernels import GroupTable, Sampling
from tests.kernels.cases import CPU, assert_same_decisions, chain, layout, randn


def drawn_chains(vocabulary):
    batch, generator = layout([chain(n) for n in (5, 1, 3, 4, 2, 4) * 8]), torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(batch.nodes, vocabulary + 3, generator=generator)[:, :vocabulary]
    logits[:, : vocabulary // 3] = -torch.inf
    qs = (logits + torch.randn(logits.shape, generator=generator)).softmax(-1)
    tokens = torch.multinomial(qs.roll(1, 0), 1, generator=generator)[:, 0].int()
    samplings = [Sampling(1.2, seed, top_k=(1, 7, 50, 10**12)[seed % 4]) for seed in range(len(batch.spans))]
    return logits, tokens, batch, samplings, dict(enumerate(qs))


@pytest.mark.parametrize("vocabulary", [5, 32, 1031])
def test_acceptance_and_picks(cpu_path, torch_path, vocabulary):
    logits, _, batch, samplings, _ = arguments = drawn_chains(vocabulary)
    generator = random.Random(0)
    lists = [generator.sample(range(vocabulary), vocabulary // 3) for _ in range(4)]
    for method, more in (
        ("accept_rejection", ()),
        ("accept_groups", (GroupTable.from_lists(lists, vocabulary, CPU),)),
    ):
        actual, expected = (getattr(path, method)(*arguments, *more) for path in (cpu_path, torch_path))
        assert_same_decisions(actual, expected)
        assert len(batch.spans) < expected.paths.lengths.sum() < batch.nodes
    actual, expected = (path.pick_tokens(logits, batch, samplings) for path in (cpu_path, torch_path))
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("key", range(0, 2**32, 2**29 - 1))
def test_a_draw_keeps_the_tokens_that_tie_with_the_last(cpu_path, torch_path, key):
    logits, sampling = randn(1, 100, seed=key % 99).round(), Sampling(0.7, top_k=9)
    (token, q), (expected, expected_q) = (path.draw(logits, sampling, key) for path in (cpu_path, torch_path))
    assert token == expected
    torch.testing.assert_close(q, expected_q)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, torch.inf])
def test_logits_that_are_not_finite_give_a_token_and_show_in_its_log_probability(cpu_path, value):
    picks, logprobs = cpu_path.pick_tokens(
        torch.full((1, 40), value), layout([chain(1)]), [Sampling(1.0, top_k=4)]
    )
    assert 0 <= picks.item() < 40
    assert not logprobs.isfinite().any()
