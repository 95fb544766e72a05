"""The trained drafter and its recipe, on a tiny model."""

import gzip
from dataclasses import asdict, replace
from typing import get_args

import pytest
import torch
from PIL import Image

from foretell import DescribeOptions, Describer, ModelError, ModelOptions, OptionError
from foretell.api.vision import DraftVisual
from foretell.decoding.draft import ROOT, Draft, Verdict
from foretell.decoding.jobs import complete
from foretell.kernels import select_backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.weights import Weights
from foretell.training.run import Run
from foretell.training.vlm import answers, trainer
from foretell.training.vlm import eagle as recipe
from foretell.training.vlm.dataset import Dataset, TrainingExample
from foretell.vlm import eagle
from foretell.vlm.compressor import OPERATORS
from foretell.vlm.eagle import EagleConfig, EagleModel
from foretell.vlm.family import ImageEmbeddings, Turn
from foretell.vlm.model import PrefillOutput, VisionLanguageModel
from tests.tiny_vlm import picture, write_tiny_vlm


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_vlm(tmp_path_factory.mktemp("vlm"))


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    (data := tmp_path_factory.mktemp("run") / "data").mkdir()
    for seed in range(5):
        Image.fromarray(picture(seed)).save(data / f"{seed}.png")
    (data / "broken.jpg").write_bytes(b"\xff\xd8\xff")
    model = ModelOptions(model=tiny, precision="fp32", device="cpu", threads=1)
    run = Run(
        data=data,
        output=data.parent / "out",
        work=data.parent / "work",
        model=model,
        epochs=24,
        credit="Ours",
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(answers, "_MAX_TOKENS", (24,))
        patch.setattr(answers, "_WITH_SCHEMAS", 0)
        patch.setattr(answers, "_REPEAT", 24)
        return run, recipe.train(run)


@pytest.fixture(scope="module")
def describer(tiny, trained):
    options = ModelOptions(
        model=tiny, drafter=str(trained[0].output), precision="fp32", device="cpu", threads=1
    )
    with Describer(options) as loaded:
        yield loaded


def test_a_drafter_is_trained_from_pictures_alone_and_a_second_run_finds_it_done(trained, monkeypatch):
    run, result = trained
    assert (result["pictures"], result["tokens"], result["held_out_tokens"]) == (4, 4 * 12 * 24, 12 * 24)
    assert result["among_four_guesses"] > 2 * 4 / 27  # twice what chance gives, among 27 tokens
    weights = Weights.load(run.output, "eagle")
    assert weights.about["data"] == "Ours"
    assert len(gzip.compress(run.output.read_bytes())) < 0.85 * run.output.stat().st_size
    monkeypatch.setattr(answers._Asker, "_encode", pytest.fail)
    monkeypatch.setattr(trainer.EagleTrainer, "loss", pytest.fail)
    assert recipe.train(run) == result
    torch.testing.assert_close(Weights.load(run.output, "eagle").tensors, weights.tensors)


def test_training_goes_on_from_a_drafter_that_is_given(trained, tmp_path):
    run, result = trained
    fresh = replace(run, output=tmp_path / "out", epochs=1)
    continued = recipe.train(replace(fresh, init=str(run.output)))
    assert continued["among_four_guesses"] > result["among_four_guesses"] - 0.05
    assert continued["among_four_guesses"] > recipe.train(fresh)["among_four_guesses"]


def test_documents_are_asked_for_json_and_every_answer_has_the_model_s_own_features(
    tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr(answers, "_MAX_TOKENS", (12,))
    (page := tmp_path / "documents" / "page.png").parent.mkdir()
    Image.fromarray(picture(0, 300, 120)).save(page)
    model = VisionLanguageModel(Checkpoint(tiny), select_backend("cpu", "fp32", 1), 4096)
    prefill, prompts = model.prefill, {}

    def spy(state, prompt):
        prompts[tuple(prompt.tokens)] = prompt
        return prefill(state, prompt)

    monkeypatch.setattr(model, "prefill", spy)
    (recorded,) = answers.generate_answers(model, [page], tmp_path / "cache")
    assert model.decoder.pool.used == 0
    texts = [model.tokenizer.decode(answer["tokens"].tolist()) for answer in recorded]
    assert [text.count("User:") for text in texts] == [1] * 6 + [2] * 2
    assert sum(text.rpartition("Assistant:")[2].startswith(' {"') for text in texts) == 4

    # The last is a follow-up, whose first turn is stored with the first answer.
    example = Dataset([recorded], model.family.image_token.id(model.tokenizer), torch.device("cpu"))[7]
    prompt = prompts[tuple(recorded[7]["tokens"][:-12].tolist())]
    assert recorded[7]["shared"] > recorded[1]["shared"] > 0
    whole = replace(prompt, tokens=recorded[7]["tokens"].tolist())
    features, _ = complete(prefill(model.decoder.reserve(1000), whole))
    expected = torch.nn.functional.rms_norm(features, [128]).flatten(1)
    torch.testing.assert_close(example.features, expected, atol=0.05, rtol=0)


def test_a_folder_with_too_few_pictures_is_refused(tiny, tmp_path):
    run = Run(data=tmp_path, output=tmp_path / "out", work=tmp_path / "work", model=ModelOptions(model=tiny))
    with pytest.raises(OptionError, match="holds no pictures"):
        recipe.train(run)
    (tmp_path / "a.jpg").write_text("not one")
    with pytest.raises(OptionError, match="under two pictures"):
        recipe.train(run)


@pytest.mark.parametrize("visual", get_args(DraftVisual))
@pytest.mark.parametrize(
    "setting", [{}, {"tiles": 5, "keep_visual": 0.1, "temperature": 0.7}], ids=["whole", "thinned"]
)
def test_every_view_of_the_pictures_saves_passes_and_changes_nothing(describer, visual, setting):
    plain, *drafted = (
        describer.describe(
            [picture(8), picture(9)],
            "Why?",
            DescribeOptions(max_tokens=40, draft=d, draft_visual=visual, **setting),
        )
        for d in ("none", "eagle", "flash", "auto")
    )
    assert {answer.text for answer in drafted} == {plain.text}
    assert max(answer.stats.passes for answer in drafted) < plain.stats.passes


@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.parametrize("forced", [4, 60, 120], ids=["short", "past its rows", "past a draft"])
def test_drafting_past_forced_text_changes_nothing(describer, forced, temperature):
    options = DescribeOptions(regex=f"([a-z]{{2}}{'-' * forced}){{2}}[ab]", temperature=temperature, seed=1)
    plain, drafted = (
        describer.describe(picture(8), "Why?", replace(options, max_tokens=300, draft=d))
        for d in ("none", "eagle")
    )
    assert (drafted.text, drafted.finish) == (plain.text, "end")
    assert drafted.stats.passes < plain.stats.passes


def test_a_drafter_for_other_weights_is_refused_and_so_is_a_damaged_one(trained, tiny, tmp_path):
    with pytest.raises(ModelError, match="has other weights"):
        Describer(ModelOptions(model=write_tiny_vlm(tmp_path, seed=1), drafter=str(trained[0].output)))
    weights = Weights.load(trained[0].output, "eagle")
    del weights.tensors["carry.weight"]
    weights.save(tmp_path / "damaged")
    with pytest.raises(ModelError, match="whole drafter"):
        Describer(ModelOptions(model=tiny, drafter=str(tmp_path / "damaged")))


@pytest.mark.parametrize("operator", OPERATORS)
@torch.no_grad()
def test_drafting_computes_what_training_did_at_every_depth(tiny, operator, monkeypatch):
    monkeypatch.setattr(trainer, "matmul_dtype", lambda device: torch.float32)
    for name, value in {"_MIN_DRAFT": 1e-6, "_MIN_EXPAND": 0, "_MIN_STEP": 0, "_MAX_STEPS": 4}.items():
        monkeypatch.setattr(eagle, name, value)
    torch.manual_seed(0)
    checkpoint = Checkpoint(tiny)
    model = VisionLanguageModel(checkpoint, select_backend("cpu", "fp32", 1), 256)
    vocabulary = torch.tensor(model.tokenizer.encode("abcdefghijklmnopqrstuvwxyz").ids)
    learner = trainer.EagleTrainer(
        EagleConfig(64, 2, 64, 2, 1), checkpoint, vocabulary, torch.randn(256), torch.rand(256) + 1
    )
    for parameter in learner.eval().parameters():
        parameter.normal_(std=0.15)
    network = EagleModel(
        Weights("eagle", "", asdict(learner.config), {}, learner.state_dict()), checkpoint, model.decoder
    )

    prompt = model.tokenize([Turn("user", [ImageEmbeddings(range(3), torch.randn(3, 16, 128), 2), "Why?"])])
    tiles = {first: len(rows) for first, rows in prompt.embeddings.items()}
    features, attention = complete(model.prefill(model.decoder.reserve(200), prompt))
    # The drafter is given the prompt but for two tokens, which then come as a pass's accepted ones.
    ours = eagle.EagleDrafter(
        network, prompt.tokens[:-2], tiles, PrefillOutput(features[:-2], attention), 200, operator
    )
    ours.observe(Verdict(Draft(), [0, 2], [], None, None, features[[-2, 0, -1]]))
    draft, again = ours.propose(prompt.tokens, 96), ours.propose(prompt.tokens, 96)
    assert again.tokens == draft.tokens

    nodes = [len(draft) - 1]
    while draft.parents[nodes[0]] != ROOT:
        nodes.insert(0, draft.parents[nodes[0]])
    branch = torch.tensor([draft.tokens[node] for node in nodes])
    unseen = torch.randn(len(nodes), 256)  # the target's features along the branch, which must not leak in
    rows = torch.cat([torch.nn.functional.rms_norm(features, [128]).flatten(1), unseen])
    tokens = torch.cat([torch.tensor(prompt.tokens[1:]), branch])
    example = TrainingExample(rows, tokens, tiles, attention, branch[:, None], torch.ones(len(nodes), 1))
    steps = list(learner.unroll([example], [operator], [1] * 4))
    expected = [
        step.logprobs[0, learner.draft_ids[token]].exp().item()
        for step, token in zip(steps, branch, strict=True)
    ]
    assert [draft.accept_probs[node] for node in nodes] == pytest.approx(expected, rel=2e-3)
