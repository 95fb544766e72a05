"""The models and options that `make test-gpu` leaves out, on a CUDA device in bf16.

A tensor on the wrong device raises. They use the torch back end, which is quicker than the interpreter.
"""

import numpy as np
import pytest
import torch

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
from foretell.decoding.jobs import complete
from foretell.kernels import select_backend
from foretell.models.checkpoint import Checkpoint
from foretell.training.run import Run
from foretell.training.vla import policy
from foretell.vlm.idefics3 import Idefics3
from foretell.vlm.merging import TileInput
from tests.lerobot import write_dataset
from tests.speech import CTC, PCM, finals, patiently, pcm
from tests.tiny_openvla import TinyOpenVLA
from tests.tiny_parakeet import write_tiny_parakeet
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
    [{"keep_visual": 0.5}, {"choices": ("yes", "no"), "temperature": 1.0}, {"regex": "[a-z]+"}],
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


@pytest.mark.parametrize("merged_patches", [0, 40])
def test_the_tower_s_padded_batch_gives_each_tile_its_own_result(tmp_path, merged_patches):
    family = Idefics3(Checkpoint(write_tiny_vlm(tmp_path)), select_backend(precision="fp32"))
    groups = np.maximum(np.arange(64) - merged_patches, 0) if merged_patches else None
    tiles = [TileInput(picture(0, 64, 64), groups), TileInput(picture(1, 64, 64))]
    for tile, batched in zip(tiles, complete(family.encode_batch(tiles)), strict=True):
        torch.testing.assert_close(batched, complete(family.encode_batch([tile]))[0], atol=1e-3, rtol=1e-3)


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
