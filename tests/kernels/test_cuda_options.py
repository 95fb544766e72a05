"""The models and options that `make test-gpu` leaves out, on a CUDA device in bf16.

A tensor on the wrong device raises. They use the torch back end, which is quicker than the interpreter.
"""

import numpy as np
import pytest

from foretell import (
    Controller,
    ControlOptions,
    DescribeOptions,
    Describer,
    HotWord,
    ModelOptions,
    Observation,
    Partial,
    TranscribeOptions,
    Transcriber,
)
from foretell.training.run import Run
from foretell.training.vla import policy
from tests.kernels.batches import assert_robots_are_batched
from tests.lerobot import write_dataset
from tests.speech import CTC, PCM, finals, patiently, pcm
from tests.tiny_openvla import TinyOpenVLA
from tests.tiny_parakeet import write_tiny_parakeet
from tests.tiny_vla0 import write_tiny_vla0
from tests.tiny_vlm import picture, write_tiny_vlm


@pytest.fixture(autouse=True)
def torch_kernels(cuda, monkeypatch):
    monkeypatch.setenv("FORETELL_KERNELS", "torch")


@pytest.mark.parametrize("model", ["openai/whisper-base", CTC, "TDT", "CTC"])
def test_a_live_beam_search_with_hot_words_and_a_language_model(tmp_path, model, caplog):
    if model.isupper():
        write_tiny_parakeet(folder := tmp_path / "parakeet", model)
        model = str(folder)
    options = TranscribeOptions(hot_words=(HotWord("cat"),), beam=2, words=True, fusion_seconds=600)
    with Transcriber(
        ModelOptions(model=model, language_model=write_tiny_vlm(tmp_path / "lm"))
    ) as transcriber:
        assert (transcriber.info.device, transcriber.info.precision) == ("cuda:0", "bf16")
        events = [*transcriber.stream(patiently(transcriber, pcm(0, 1.6)), PCM, options)]
    assert any(isinstance(event, Partial) for event in events) and finals(events)[0].words
    assert not caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"keep_visual": 0.5},
        {"choices": ("yes", "no"), "temperature": 1.0},
        {"regex": "[a-z]+"},
        {"schema": '{"type": "object"}'},
    ],
    ids=str,
)
def test_an_answer(tmp_path, options):
    with Describer(ModelOptions(model=write_tiny_vlm(tmp_path))) as describer:
        assert describer.describe(picture(0), "Why?", DescribeOptions(max_tokens=8, **options)).text


def test_openvla(tmp_path):
    with Controller(ModelOptions(model=str(TinyOpenVLA().save(tmp_path)))) as controller:
        chunk = controller.act(
            Observation({"any": picture(0)}, "go"), ControlOptions(norm_key="arm", keep_visual=0.5)
        )
    assert np.isfinite(chunk.actions).all() and np.shape(chunk.actions) == (1, 7)


def test_openvla_s_towers_batch_robots_observations(tmp_path):
    assert_robots_are_batched(str(TinyOpenVLA().save(tmp_path)))


def test_vla0(tmp_path):
    seen = Observation({"top": picture(0), "hand": picture(1)}, "go", (0.3, 0.0, 20.0))
    with Controller(ModelOptions(model=write_tiny_vla0(tmp_path))) as controller:
        chunk = controller.act(seen)
    assert controller.info.device == "cuda:0" and np.shape(chunk.actions) == (4, 3)


@pytest.fixture(scope="module")
def smolvlm_policy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy")
    data = write_dataset(
        folder / "data", lengths=(4,) * 4, tasks=("up", "down"), state=lambda _, step: [step % 2]
    )
    model = ModelOptions(model=write_tiny_vlm(folder / "vlm"), device="cpu", threads=1)
    policy.train(
        Run(
            data=data,
            output=folder / "policy",
            work=folder / "work",
            model=model,
            epochs=1,
            horizon=2,
            actions="relative",
        )
    )
    return str(folder / "policy")


def test_a_policy_on_smolvlm(smolvlm_policy):
    with Controller(ModelOptions(model=smolvlm_policy)) as controller:
        chunk = controller.act(Observation({"front": picture(0)}, "up", (0,)))
    assert controller.info.device == "cuda:0" and len(chunk.actions) == 2
