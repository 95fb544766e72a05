"""Acceptance rules, through the decode loop."""

import itertools

import pytest
import torch

from foretell.api.errors import OptionError
from foretell.decoding import budget, loop
from foretell.decoding.draft import ROOT, Draft
from foretell.decoding.generation import Generation
from foretell.decoding.rules import Exact, Groups, Rejection, Tolerance
from foretell.decoding.sizing import PassCost
from foretell.kernels import Backend, Sampling
from foretell.models.cache import KVCache, KVPool
from foretell.models.checkpoint import Checkpoint
from foretell.models.llama import Llama, LlamaState
from foretell.models.target import Output
from tests.kernels import oracle
from tests.kernels.cases import CPU, group_table, randn
from tests.tiny_llama import VOCABULARY, write_tiny_llama

BACKEND = Backend(CPU, "fp32", 1)
FREE_NODES, DEAR_NODES = PassCost((1, 2), (1e3, 1e3)), PassCost((1, 2), (1e-9, 1e3))
WARM = Sampling(1.0, seed=1)


class Markov:
    """A target whose logits depend on the last token alone."""

    def __init__(self, table):
        self.table, self.backend, self.pool = table, BACKEND, KVPool(BACKEND, 1, 1, 1, 32)

    def forward(self, states, tokens, batch):
        return Output(self.table[tokens])

    def logits(self, hidden):
        return hidden.clone()

    def generation(self, **options):
        return Generation(state=LlamaState(KVCache(0, 32)), prompt=[0], **options)


class Sampler:
    """Draws a binary tree, breadth first, from a Markov model."""

    def __init__(self, qs, seed=0):
        self.qs, self.generator, self.verdicts = qs, torch.Generator().manual_seed(seed), []

    def propose(self, tokens, limit):
        draft = Draft()
        for node in range(limit + 2):  # "about" the limit
            parent = node // 2 - 1
            draft.distributions[parent] = q = self.qs[tokens[-1] if parent == ROOT else draft.tokens[parent]]
            token = int(torch.multinomial(q, 1, generator=self.generator))
            draft.add(token, parent, float(q[token]))
        return draft

    def observe(self, verdict):
        self.verdicts.append(verdict)


class Script:
    """Drafts the rest of a fixed sequence."""

    def __init__(self, tokens):
        self.tokens = tokens

    def propose(self, tokens, limit):
        draft = Draft()
        for node, token in enumerate(self.tokens[len(tokens) :]):
            draft.add(token, node - 1, 0.9)
        return draft

    def observe(self, verdict):
        self.last = verdict


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return Llama(Checkpoint(write_tiny_llama(tmp_path_factory.mktemp("llama"))), BACKEND, 8000)


def streams(llama):
    """One of each rule, out of order. The long prompt is still being read when the others first accept."""
    qs = randn(VOCABULARY, VOCABULARY).softmax(-1)
    table = group_table([range(0, 60), range(40, VOCABULARY)], VOCABULARY, CPU)
    settings = [
        (Rejection(6), Sampling(3.0, seed=1), 3),
        (Exact(), Sampling(), 150),
        (Groups(table, 7), Sampling(1.0, seed=2, top_k=30), 1),
        (Tolerance(range(VOCABULARY), (40, 40, 0), draft_size=6), Sampling(), 2),
        (Rejection(2), Sampling(4.0, seed=3, top_p=0.9), 1),
        (Exact(draft_size=4), Sampling(2.0, seed=4), 5),
    ]
    return [
        Generation(
            state=llama.reserve(length + 30),
            prompt=[token % VOCABULARY for token in range(length)],
            max_tokens=16,
            drafter=Sampler(qs),
            sampling=sampling,
            rule=rule,
        )
        for rule, sampling, length in settings
    ]


def test_streams_of_every_rule_share_passes_and_decode_as_they_do_alone(llama):
    alone, together = streams(llama), streams(llama)
    for generation in alone:
        loop.DecodeLoop(llama, FREE_NODES).run(generation)
    loop.DecodeLoop(llama, DEAR_NODES).run(*together)
    assert [g.output for g in together] == [g.output for g in alone]
    assert all(len(together[stream].drafter.verdicts) < 16 for stream in (0, 2, 3, 4))


def test_every_rule_leaves_the_cache_and_logprobs_of_the_tokens_it_emitted(llama):
    generations = streams(llama)
    loop.DecodeLoop(llama, FREE_NODES).run(*generations)
    for g in generations:
        _, _, output = loop.verify(llama, [(llama.reserve(len(g.tokens)), g.tokens[:-1], Draft())])
        logprobs = llama.logits(output.hidden)[-16:].log_softmax(-1)[range(16), g.output]
        assert g.logprobs == pytest.approx(logprobs.tolist(), abs=1e-3)


def test_whole_outputs_under_rejection_follow_the_target():
    target, qs = Markov(randn(3, 3, seed=1)), randn(3, 3, seed=2).softmax(-1)
    generations = [
        target.generation(
            max_tokens=3, drafter=Sampler(qs, seed), sampling=Sampling(1.0, seed), rule=Rejection(5)
        )
        for seed in range(1000)
    ]
    loop.DecodeLoop(target, DEAR_NODES).run(*generations)
    p, outputs = target.table.softmax(-1), list(itertools.product(range(3), repeat=3))
    probs = torch.stack([p[0, a] * p[a, b] * p[b, c] for a, b, c in outputs])
    assert oracle.chi_square([outputs.index(tuple(g.output)) for g in generations], probs) > 1e-3


@pytest.mark.parametrize(
    ("rule", "parents"),
    [(Rejection(4), [ROOT, ROOT, 0, 0]), (Groups(group_table([], 2, CPU), 2), [ROOT, 0])],
    ids=["rejection", "groups"],
)
def test_a_fixed_draft_is_neither_cut_by_cost_nor_paused(rule, parents):
    target, useless = Markov(torch.tensor([[0.0, -torch.inf]] * 2)), Sampler(torch.tensor([[0.0, 1.0]] * 2))
    generation = target.generation(max_tokens=12, drafter=useless, sampling=WARM, rule=rule)
    loop.DecodeLoop(target, DEAR_NODES).run(generation)
    assert generation.output == [0] * 12
    assert [verdict.draft.parents for verdict in useless.verdicts[:10]] == [parents] * 10
    assert not useless.verdicts[-1].draft  # no room is left for an accepted token


def test_each_action_dimension_has_its_own_tolerance_across_passes():
    target = Markov(torch.eye(10)[[5] * 10])
    rule = Tolerance(range(10), (2, 1, 0), draft_size=3)
    generation = target.generation(max_tokens=9, drafter=Script([0, 7, 7, 6, 3, 4, 5, 8, 6, 6]), rule=rule)
    loop.DecodeLoop(target, FREE_NODES).run(generation)
    assert generation.output == [7, 5, 5, 3, 4, 5, 5, 6, 5]


def test_time_in_observe_is_charged_to_the_budget(monkeypatch):
    now, costs = [0.0], []

    class Slow(Script):
        def observe(self, verdict):
            now[0] += 500

    monkeypatch.setattr(budget, "time", type("Clock", (), {"perf_counter": staticmethod(lambda: now[0])}))
    monkeypatch.setattr(budget.DraftBudget, "charge", lambda self, draft, path, cost: costs.append(cost))
    target = Markov(torch.eye(2))
    loop.DecodeLoop(target, FREE_NODES).run(target.generation(max_tokens=2, drafter=Slow([])))
    assert costs == [0.5, 0.5]


def test_only_rules_that_change_the_answer_have_a_lossy_name():
    names = [rule.lossy for rule in (Exact, Rejection, Groups, Tolerance)]
    assert names == [None, None, "group_acceptance", "tolerance_acceptance"]


def test_bad_rules_are_refused_before_they_can_fail_a_shared_pass():
    with pytest.raises(OptionError, match="temperature above 0"):
        Markov(torch.eye(2)).generation(max_tokens=1, rule=Rejection(3))
    with pytest.raises(OptionError, match="draft_size"):
        Rejection(0)
    with pytest.raises(OptionError, match="radii"):
        Tolerance(range(4), (1, -1))


def test_a_subtree_keeps_the_distributions_of_its_parents():
    draft = Sampler(randn(4, 4).softmax(-1)).propose([0], 4)
    subtree = draft.select([1, 4])
    assert subtree.distributions.keys() == {ROOT, 0}
    assert subtree.distributions[0] is draft.distributions[1]
