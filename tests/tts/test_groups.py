"""Similarity groups, and what the whole loop emits with them and the real drafter."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from foretell.decoding.draft import ROOT, Draft
from foretell.decoding.generation import Generation
from foretell.decoding.loop import DecodeLoop, verify
from foretell.decoding.rules import Groups, Rejection
from foretell.decoding.sizing import PassCost
from foretell.kernels import Sampling, select_backend
from foretell.models.weights import Weights
from foretell.training.tts.calibration import Trial, choose
from foretell.tts import groups
from foretell.tts.drafter.network import Network, SpeechDrafter
from foretell.tts.loading import load_model
from tests.kernels import oracle
from tests.tiny_speech import SLOTS

SAMPLING, DRAWS = Sampling(1.0, top_k=8), 1200


@pytest.fixture(scope="module", params=["fp32", "int8"])
def network(request, voice):
    model = load_model(voice.model, select_backend("cpu", request.param, 1))
    return Network(Weights.load(Path(voice.drafter), "speech-drafter"), model)


def as_lists(offsets, members):
    return [group.tolist() for group in members.tensor_split(offsets[1:-1].tolist())]


def test_blocks_give_the_groups_of_the_definition_within_each_slot(monkeypatch):
    vectors = torch.nn.functional.normalize(
        torch.randn(2, 50, 6, generator=torch.Generator().manual_seed(0)), dim=2
    )
    thresholds = [*groups.thresholds_for(vectors[:1], 5), 1.0]
    assert groups.thresholds_for(vectors, 1) == [1, 1]
    assert np.diff(groups.build(vectors, groups.thresholds_for(vectors, 8))[0][::50]) / 50 == pytest.approx(
        [8**0.5, 8**1.5], abs=0.1
    )
    monkeypatch.setattr(groups, "_BLOCK", 7)
    built = as_lists(*groups.build(vectors, thresholds))
    assert built[:50] == [
        [1 + t for t in range(50) if vectors[0, t] @ seed > thresholds[0]] for seed in vectors[0]
    ]
    assert sum(map(len, built[:50])) / 50 == pytest.approx(5, abs=0.1)
    assert built[50:] == [[token] for token in range(51, 101)]


def test_the_table_is_built_once_and_again_if_its_file_is_spoilt(network, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = groups.load_groups(network.model, network.thresholds)
    with monkeypatch.context() as patch:
        patch.delattr(groups, "build")
        assert groups.load_groups(network.model, network.thresholds).members.equal(first.members)
    (file,) = tmp_path.rglob("*.safetensors")
    file.write_bytes(b"spoilt")
    assert groups.load_groups(network.model, network.thresholds).members.equal(first.members)


@pytest.mark.parametrize(
    ("errors", "size"),
    [
        ([0.10, 0.105, 0.11, 0.115], 32),
        ([0.10, 0.115, 0.13, 0.145], 8),
        ([0.10, 0.13, 0.10, 0.115], 32),  # one unlucky size does not stop it
        ([1, 1, 1, 1], 1),
    ],
)
def test_calibration_keeps_the_largest_size_that_adds_two_points_at_most(errors, size):
    assert choose(dict(zip((1, 8, 16, 32), map(Trial, (2.0, 2.2, 2.4, 2.6), errors), strict=True))) == size


@torch.no_grad()
def generate(network, rule, seeds, tokens):
    """The first token is forced, so that the second is drafted and judged from one p and one q."""
    model, generations = network.model, []

    def force(logits, output, draft):
        if not output:
            logits[0, 5] = 1e4

    for seed in seeds:
        sampling, prompt = replace(SAMPLING, seed=seed), model.renumber(model.layout.prompt("open", None))
        drafter, state = SpeechDrafter(network, sampling), model.decoder.reserve(2 + tokens)
        settings = {"drafter": drafter, "logit_rule": force, "sampling": sampling, "rule": rule}
        generations.append(Generation(state=state, prompt=prompt, max_tokens=tokens, **settings))
    DecodeLoop(model, PassCost((1, 2), (1, 1))).run(*generations)
    for generation in generations:
        model.decoder.release(generation.state)
    return generations


@torch.no_grad()
def test_the_loop_emits_the_closed_form_with_groups_and_the_target_s_tokens_without(network):
    model = network.model
    grouped = generate(network, Groups(groups.load_groups(model, network.thresholds), 1), range(DRAWS), 3)
    exact = generate(network, Rejection(1), range(DRAWS), 3)
    tokens = grouped[0].tokens[:3]
    hidden = verify(model, [(state := model.decoder.reserve(3), tokens, Draft())])[2].hidden
    model.decoder.release(state)
    drafter = SpeechDrafter(network, SAMPLING)
    drafter._hidden = hidden[1:2, :-1]
    p, q = (
        oracle.distribution(model.logits(hidden)[2], SAMPLING),
        drafter.propose(tokens, 1).distributions[ROOT],
    )
    lists = [[0], *as_lists(*groups.build(groups.directions(model), network.thresholds))]
    assert (
        oracle.chi_square([g.output[1] for g in grouped], oracle.group_emission(p, q.double(), lists)) > 1e-3
    )
    assert oracle.chi_square([g.output[1] for g in grouped], p) < 1e-6
    assert oracle.chi_square([g.output[1] for g in exact], p) > 1e-3


def test_every_token_is_of_its_position_s_slot(network):
    rule = Groups(groups.load_groups(network.model, network.thresholds), 3)
    for generation in generate(network, rule, range(5), 30):
        slots = [0, *map(network.model.slot_after, generation.output[:-1])]
        assert all(token in network.model.legal[s] for s, token in zip(slots, generation.output, strict=True))
        assert set(slots) == set(range(SLOTS))
