"""Chi-square tests of what each sampling rule emits, with biased rules to show that the tests can fail.

A request emits its first token, and its second too if the first was a draft node's. The pair is tested.
"""

import pytest
import torch

from foretell.kernels import Sampling, rng
from tests.kernels import oracle
from tests.kernels.cases import emitted, group_table, make_batch, randn

DRAWS, VOCABULARY = 1500, 6
PASS, FAIL = 1e-3, 1e-6
FORK, CHAIN = [-1, 0, 0, 0, 1, 2, 3], [-1, 0, 1]
GROUPS = [[0, 1], [1, 2, 3], [3, 4], [0, 3], [5]]
# Markov models: row `t` follows token `t`, and every request starts from token 0.
TARGET = 0.6 * randn(VOCABULARY, VOCABULARY, seed=5)
DRAFTER = (TARGET + randn(VOCABULARY, VOCABULARY, seed=3)).softmax(-1)


def target_probs(**options):
    return torch.stack([oracle.distribution(row, Sampling(**options)) for row in TARGET])


def draft_and_verify(tree, device, drafter=DRAFTER, **options):
    """The arguments of a rule, for `DRAWS` requests that each draw their own draft."""
    tokens, generator = torch.zeros(DRAWS, len(tree), dtype=torch.long), torch.Generator().manual_seed(0)
    for node in range(1, len(tree)):
        tokens[:, node] = torch.multinomial(drafter[tokens[:, tree[node]]], 1, generator=generator)[:, 0]
    tokens, samplings = tokens.flatten(), [Sampling(seed=seed, **options) for seed in range(DRAWS)]
    batch, draft_probs = (
        make_batch([tree] * DRAWS, device=device),
        dict(enumerate(drafter[tokens].to(device))),
    )
    return TARGET[tokens].to(device), tokens.int().to(device), batch, samplings, draft_probs


def p_value(outputs, probs):
    """The p-value of the first two tokens. A second that the pass did not emit is drawn from the truth."""
    generator = torch.Generator().manual_seed(1)
    seconds = [
        o[1] if len(o) > 1 else int(torch.multinomial(probs[o[0]], 1, generator=generator)) for o in outputs
    ]
    assert sum(len(output) > 1 for output in outputs) > DRAWS / 4
    pairs = [output[0] * VOCABULARY + second for output, second in zip(outputs, seconds, strict=True)]
    return oracle.chi_square(pairs, (probs[0, :, None] * probs).flatten())


def sample_exact(backend, **options):
    logits, tokens, batch, samplings, _ = draft_and_verify(FORK, backend.device, **options)
    picks, _ = backend.pick_tokens(logits, batch, samplings)
    paths = backend.accept_exact(tokens, picks, batch)
    return [
        [int(picks[s.node_start + n]) for n in path if n >= 0]
        for s, path in zip(batch.spans, paths.nodes.tolist(), strict=True)
    ]


@pytest.mark.parametrize("limits", [{}, {"top_k": 4, "top_p": 0.8}], ids=str)
def test_gumbel_max_sampling_follows_the_target(fast_backend, limits):
    assert (
        p_value(
            sample_exact(fast_backend, temperature=0.8, **limits), target_probs(temperature=0.8, **limits)
        )
        > PASS
    )


def test_noise_that_ignores_the_position_fails(fast_backend, monkeypatch):
    """Each token alone still follows the target, so only the pair can tell."""
    key = rng.position_key
    monkeypatch.setattr(rng, "position_key", lambda seed, position: key(seed, 0))
    assert p_value(sample_exact(fast_backend, temperature=0.8), target_probs(temperature=0.8)) < FAIL


@pytest.mark.parametrize(("tree", "top_k"), [(FORK, 0), (CHAIN, 4)], ids=["fork", "chain"])
def test_rejection_sampling_follows_the_target(fast_backend, tree, top_k):
    arguments = draft_and_verify(tree, fast_backend.device, temperature=0.8, top_k=top_k)
    outputs = emitted(fast_backend.accept_rejection(*arguments), arguments[2])
    assert p_value(outputs, target_probs(temperature=0.8, top_k=top_k)) > PASS


def test_a_lenient_rejection_rule_fails(fast_backend):
    """It accepts with chance 1.5 p / q."""
    *arguments, draft_probs = draft_and_verify(CHAIN, fast_backend.device, temperature=0.8)
    accepted = fast_backend.accept_rejection(*arguments, {node: q / 1.5 for node, q in draft_probs.items()})
    assert p_value(emitted(accepted, arguments[2]), target_probs(temperature=0.8)) < FAIL


def first_tokens_by_groups(backend, groups, leniency=1.0, drafter=DRAFTER):
    *arguments, draft_probs = draft_and_verify([-1, 0], backend.device, drafter, temperature=1.0)
    table = group_table(groups, VOCABULARY, backend.device)
    accepted = backend.accept_groups(
        *arguments, {node: q / leniency for node, q in draft_probs.items()}, table
    )
    return [output[0] for output in emitted(accepted, arguments[2])]


def test_overlapping_groups_emit_what_the_rule_defines(fast_backend):
    p, q = target_probs(temperature=1.0)[0], torch.tensor([0.05, 0.3, 0.1, 0.35, 0.05, 0.15])
    tokens = first_tokens_by_groups(fast_backend, GROUPS, drafter=q.expand(VOCABULARY, -1))
    assert oracle.chi_square(tokens, oracle.group_emission(p, q.double(), GROUPS)) > PASS
    assert oracle.chi_square(tokens, p) < FAIL  # which is why the rule is lossy


@pytest.mark.parametrize(
    "groups", [[[0, 1, 2], [3, 4], [5]], [[t] for t in range(VOCABULARY)]], ids=["disjoint", "singletons"]
)
def test_the_emitted_group_follows_the_target_and_a_lenient_rule_fails(fast_backend, groups):
    """In disjoint groups a token shows its group. With singletons this is rejection sampling."""
    labels = {token: label for label, group in enumerate(groups) for token in group}
    masses = oracle.group_masses(target_probs(temperature=1.0)[0], groups)
    fair, lenient = (
        [labels[t] for t in first_tokens_by_groups(fast_backend, groups, leniency)] for leniency in (1.0, 1.5)
    )
    assert oracle.chi_square(fair, masses) > PASS
    assert oracle.chi_square(lenient, masses) < FAIL
