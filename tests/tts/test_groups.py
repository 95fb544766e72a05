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
from foretell.tts import groups
from foretell.tts.drafter import DraftModel, SpeechDrafter
from foretell.tts.families import load_model
from tests.kernels import oracle
from tests.tiny_speech import CODEBOOKS

SAMPLING, DRAWS = Sampling(1.0, top_k=8), 1200


@pytest.fixture(scope="module", params=["fp32", "int8"])
def draft_model(request, voice):
    model = load_model(voice.model, select_backend("cpu", request.param, 1))
    return DraftModel(Weights.load(Path(voice.drafter), "speech-drafter"), model)


def as_lists(offsets, members):
    return [group.tolist() for group in members.tensor_split(offsets[1:-1].tolist())]


def test_blocks_give_the_groups_of_the_definition_within_each_codebook(monkeypatch):
    embeddings = torch.nn.functional.normalize(
        torch.randn(2, 50, 6, generator=torch.Generator().manual_seed(0)), dim=2
    )
    thresholds = [*groups.find_thresholds(embeddings[:1], 5), 1.0]
    assert groups.find_thresholds(embeddings, 1) == [1, 1]
    assert np.diff(
        groups.build_groups(embeddings, groups.find_thresholds(embeddings, 8))[0][::50]
    ) / 50 == pytest.approx([8**0.5, 8**1.5], abs=0.1)
    monkeypatch.setattr(groups, "_BLOCK", 7)
    built = as_lists(*groups.build_groups(embeddings, thresholds))
    assert built[:50] == [
        [1 + t for t in range(50) if embeddings[0, t] @ seed > thresholds[0]] for seed in embeddings[0]
    ]
    assert sum(map(len, built[:50])) / 50 == pytest.approx(5, abs=0.1)
    assert built[50:] == [[token] for token in range(51, 101)]


def test_the_table_is_built_once_and_again_if_its_file_is_spoilt(draft_model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = groups.load_groups(draft_model.target, draft_model.thresholds)
    with monkeypatch.context() as patch:
        patch.delattr(groups, "build_groups")
        assert groups.load_groups(draft_model.target, draft_model.thresholds).members.equal(first.members)
    (file,) = tmp_path.rglob("*.safetensors")
    file.write_bytes(b"spoilt")
    assert groups.load_groups(draft_model.target, draft_model.thresholds).members.equal(first.members)


@torch.no_grad()
def generate(draft_model, rule, seeds, tokens):
    """The first token is forced, so that the second is drafted and judged from one p and one q."""
    model, generations = draft_model.target, []

    def force(logits, output, draft):
        if not output:
            logits[0, 5] = 1e4

    for seed in seeds:
        sampling, prompt = (
            replace(SAMPLING, seed=seed),
            model.to_compact_ids(model.layout.prompt("open", None)),
        )
        drafter, state = SpeechDrafter(draft_model, sampling), model.decoder.reserve(2 + tokens)
        settings = {"drafter": drafter, "logit_rule": force, "sampling": sampling, "rule": rule}
        generations.append(Generation(state=state, prompt=prompt, max_tokens=tokens, **settings))
    DecodeLoop(model, PassCost((1, 2), (1, 1))).run(*generations)
    for generation in generations:
        model.decoder.release(generation.state)
    return generations


@torch.no_grad()
def test_the_loop_emits_the_closed_form_with_groups_and_the_target_s_tokens_without(draft_model):
    model = draft_model.target
    grouped = generate(
        draft_model, Groups(groups.load_groups(model, draft_model.thresholds), 1), range(DRAWS), 3
    )
    exact = generate(draft_model, Rejection(1), range(DRAWS), 3)
    tokens = grouped[0].tokens[:3]
    hidden = verify(model, [(state := model.decoder.reserve(3), tokens, Draft())])[2].hidden
    model.decoder.release(state)
    drafter = SpeechDrafter(draft_model, SAMPLING)
    drafter._hidden = hidden[1:2, :-1]
    p, q = (
        oracle.distribution(model.logits(hidden)[2], SAMPLING),
        drafter.propose(tokens, 1).distributions[ROOT],
    )
    lists = [[0], *as_lists(*groups.build_groups(groups.code_embeddings(model), draft_model.thresholds))]
    assert (
        oracle.chi_square([g.output[1] for g in grouped], oracle.group_emission(p, q.double(), lists)) > 1e-3
    )
    assert oracle.chi_square([g.output[1] for g in grouped], p) < 1e-6
    assert oracle.chi_square([g.output[1] for g in exact], p) > 1e-3


def test_every_token_is_of_its_position_s_codebook(draft_model):
    rule = Groups(groups.load_groups(draft_model.target, draft_model.thresholds), 3)
    ranges = draft_model.target.codebooks.token_ranges
    for generation in generate(draft_model, rule, range(5), 30):
        codebooks = [0, *map(draft_model.target.next_codebook, generation.output[:-1])]
        assert all(token in ranges[index] for index, token in zip(codebooks, generation.output, strict=True))
        assert set(codebooks) == set(range(CODEBOOKS))
