"""A policy on a tiny random SmolVLM: its training, its distillation, and the same weights when served."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.vla.smolvlm import unseen_wordings
from foretell import (
    Controller,
    ControlOptions,
    InputError,
    ModelError,
    ModelOptions,
    Observation,
    OptionError,
)
from foretell.decoding.jobs import complete
from foretell.kernels import select_backend
from foretell.models.weights import Weights
from foretell.sim.tasks import TASKS
from foretell.sim.wordings import reword
from foretell.training.run import Run
from foretell.training.vla import ceed, policy
from foretell.training.vla.lora import LoRADecoder, Prompts
from foretell.vla.small import normalize_instruction
from foretell.vla.smolvlm import Tower, load_adapter, resize_images
from tests.lerobot import write_dataset
from tests.tiny_llama import write_tiny_llama
from tests.tiny_vlm import picture, write_tiny_vlm

WORDS = ("up", "down")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Only the words tell the first value of an action, and only the picture the second."""
    folder = tmp_path_factory.mktemp("smolvlm")
    data = write_dataset(
        folder / "data",
        lengths=(4,) * 8,
        names=("x", "y"),
        tasks=WORDS,
        grey=lambda episode, *_: 60 + 140 * (episode // 2 % 2),
        state=lambda episode, step: [step % 2],
        action=lambda episode, step: [1.0 - 2 * (episode % 2), 10.0 * (episode // 2 % 2)],
    )
    model = ModelOptions(model=write_tiny_vlm(folder / "vlm"), device="cpu", threads=1)
    run = Run(data=data, output=folder / "policy", work=folder / "work", model=model, epochs=80, horizon=5)
    policy.train(run)
    return run


def served(path, **options):
    return Controller(ModelOptions(model=str(path), device="cpu", threads=1, **options))


def seen(instruction="up", grey=60, state=(0,)):
    return Observation({"front": np.full((64, 64, 3), grey, np.uint8)}, instruction, state)


def assert_follows_words_and_picture(controller, options):
    for instruction, x in (("Up!", 1), ("down", -1)):
        for grey, y in ((60, 0), (200, 10)):
            actions = np.array(controller.act(seen(instruction, grey), options).actions)
            assert actions / [1, 5] == pytest.approx(np.tile([x, y / 5], (5, 1)), abs=0.4)


def test_it_learns_from_both_the_words_and_the_picture(run):
    with served(run.output) as controller:
        assert_follows_words_and_picture(controller, ControlOptions())


def test_it_is_distilled_for_early_exit(run, tmp_path):
    model = replace(run.model, model=str(run.output))
    ceed.train(replace(run, model=model, output=tmp_path / "student", epochs=2, horizon=None))
    teacher, student = (Weights.load(path, "policy").tensors for path in (run.output, tmp_path / "student"))
    changed = {name.split(".")[0] for name in teacher if not torch.allclose(teacher[name], student[name])}
    assert "lora" in changed and "senses" not in changed
    with served(tmp_path / "student") as controller:
        assert_follows_words_and_picture(controller, ControlOptions(early_exit=1))


def test_the_shared_decoder_writes_what_the_trained_one_does(run):
    config, backbone, adapter = load_adapter("policy", Weights.load(run.output, "policy"))
    backend, texts = select_backend("cpu", "fp32", 1), ["a wording that it never saw", "up"]
    tower, pixels = Tower(backbone, config.tower_layers, config.image_size, backend), picture(0)
    features = complete(tower.encode(torch.from_numpy(resize_images([Image.fromarray(pixels)], 64))))
    observations = adapter.senses(adapter.senses.reduce(features)[None], config.standardize([[1]]))
    order = [1, 0, 1]  # Rows share wordings, which differ in length.
    prompts = Prompts([*map(backbone.tokenize, texts)], torch.tensor(order), observations.expand(3, -1, -1))
    with served(run.output, precision="fp32") as controller:
        plain, jacobi = (
            [controller.act(Observation({"front": pixels}, texts[i], [1]), options) for i in order]
            for options in (ControlOptions(draft=draft, step_margin=np.inf) for draft in ("none", "jacobi"))
        )
    assert [chunk.actions for chunk in jacobi] == [chunk.actions for chunk in plain]
    tokens = torch.from_numpy(config.space.encode(np.array([chunk.actions for chunk in plain]))).flatten(1)
    assert LoRADecoder(backbone, adapter, backend)(prompts, tokens).argmax(2).tolist() == tokens.tolist()


@pytest.mark.parametrize(
    ("observation", "cause"),
    [(seen(" ?"), "has no words"), (seen("up " * 200), "600 tokens"), (seen(state=[50]), r"state\[0\]")],
)
def test_a_bad_observation_is_refused(run, observation, cause):
    with served(run.output) as controller, pytest.raises(InputError, match=cause):
        controller.act(observation)


def test_a_file_is_refused_on_other_weights(run, tmp_path):
    weights = Weights.load(run.output, "policy")
    other = {"model": write_tiny_vlm(tmp_path / "vlm", seed=1)}
    replace(weights, settings=weights.settings | other).save(tmp_path / "moved")
    with pytest.raises(ModelError, match="whose weights have changed"):
        served(tmp_path / "moved")


def test_what_cannot_be_trained_is_refused(run, tmp_path):
    write_tiny_llama(tmp_path / "llama")
    with pytest.raises(ModelError, match=r"built on a SmolVLM.*'llama'"):
        policy.train(replace(run, model=replace(run.model, model=str(tmp_path / "llama"))))
    with pytest.raises(OptionError, match="a policy already"):
        policy.train(replace(run, model=replace(run.model, model="metaworld")))
    with pytest.raises(OptionError, match="--layers is at most"):
        policy.train(replace(run, layers=40))
    with pytest.raises(OptionError, match="--image-size must be a multiple of 32"):
        policy.train(replace(run, image_size=100))
    with pytest.raises(OptionError, match="need --model"):
        policy.train(replace(run, model=ModelOptions(), layers=2))


def test_the_benchmarks_wordings_are_not_trainings():
    rng = random.Random(0)
    drawn = {task: {reword(instruction, rng) for _ in range(5000)} for task, instruction in TASKS.items()}
    assert min(map(len, drawn.values())) > 3000
    for thing in ("drawer", "window", "faucet"):
        assert not drawn[f"{thing}-open"] & drawn[f"{thing}-close"]
    known = {word for texts in drawn.values() for text in texts for word in text.split()}
    assert all(set(normalize_instruction(text).split()) - known for _, _, text in unseen_wordings())
