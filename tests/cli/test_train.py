"""`foretell train` around stand-ins for the recipes, which have their own tests."""

import json
import logging
import sys
from types import SimpleNamespace

import pytest

from foretell import InputError, ModelOptions
from foretell.training.run import Run

MODULES = {
    "hybrid": "foretell.training.asr.hybrid",
    "label-context": "foretell.training.asr.label_context",
    "eagle": "foretell.training.vlm.eagle",
}


@pytest.fixture
def train(invoke, monkeypatch, tmp_path):
    def train(name, recipe, *flags):
        monkeypatch.setitem(sys.modules, MODULES[name], SimpleNamespace(train=recipe))
        return invoke("train", name, "--data", tmp_path, "-o", tmp_path / "out", *flags)

    return train


@pytest.mark.parametrize("name", ["hybrid", "eagle"])
def test_progress_and_the_result_go_to_their_own_streams(train, tmp_path, name):
    runs = []

    def recipe(run):
        runs.append(run)
        logging.getLogger("foretell.training.loop").info("Step 1 of 2")
        return {"tokens_per_pass": 3.5}

    flags = ("--model", "m", "--device", "cpu", "--threads", 1, "--epochs", 2, "--seed", 3, "--credit", "Us")
    result = train(name, recipe, *flags, "--work", tmp_path / "work")
    assert (result.returncode, result.stderr) == (0, "Step 1 of 2\n")
    assert json.loads(result.stdout) == {"tokens_per_pass": 3.5}
    model = ModelOptions(model="m", device="cpu", threads=1)
    paths = {"data": tmp_path, "output": tmp_path / "out", "work": tmp_path / "work"}
    assert runs == [Run(**paths, model=model, epochs=2, seed=3, credit="Us")]


@pytest.mark.parametrize(("flags", "expected"), [((), None), (("--lail", "an/lm"), "an/lm")])
def test_label_context_is_given_its_language_model(train, tmp_path, flags, expected):
    def recipe(run, lail=None):
        assert run == Run(data=tmp_path, output=tmp_path / "out")
        return {"lail": lail}

    assert json.loads(train("label-context", recipe, *flags).stdout) == {"lail": expected}


def test_a_failure_is_one_line(train):
    def recipe(run):
        raise InputError("no speech")

    result = train("hybrid", recipe)
    assert (result.returncode, result.stdout, result.stderr) == (1, "", "error: no speech\n")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--lail", "m"], "--lail"),
        (["--init", "f"], "--init applies to eagle"),
        (["--minutes", "1"], "--minutes applies to policy and ceed"),
        (["--epochs", "0"], "epochs"),
        (["--data", __file__], "not a folder"),
    ],
)
def test_bad_options_are_refused_before_training(train, flags, cause):
    result = train("hybrid", None, *flags)
    assert (result.returncode, cause in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["other", "--data", ".", "-o", "out"], "label-context"),
        (["hybrid", "-o", "out"], "--data"),
        (["hybrid", "--data", "."], "--output"),
    ],
)
def test_the_name_the_data_and_the_output_are_required(invoke, arguments, cause):
    result = invoke("train", *arguments)
    assert (result.returncode, cause in result.stderr) == (2, True)
