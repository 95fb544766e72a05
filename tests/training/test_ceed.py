"""Consistency distillation, of a random policy on a few of the experts' episodes."""

from dataclasses import replace

import pytest
import torch

from foretell import Controller, ControlOptions, ModelOptions, OptionError
from foretell.training.run import Run
from foretell.training.vla import ceed, dataset
from tests.tiny_policy import SHAPE, observation, write_tiny_policy


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ceed")
    model = ModelOptions(model=write_tiny_policy(folder / "teacher"), device="cpu", threads=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dataset, "EXPERT_EPISODES", 1)
        patch.setattr(ceed, "HPARAMS", ceed.HPARAMS._replace(lr=1e-2))
        yield Run(data=None, output=folder / "student", work=folder / "work", model=model, epochs=20)


def test_the_student_needs_fewer_passes(run):
    result = ceed.train(run)
    assert result["passes"] < 0.7 * result["teacher"]["passes"]
    with Controller(replace(run.model, model=str(run.output))) as student:
        assert len(student.act(observation(), ControlOptions(early_exit=2)).actions) == 8


def test_the_label_is_the_teachers_chunk_only_where_that_is_near_the_demonstration():
    teacher, shown = torch.tensor([[100, 120], [100, 130]]), torch.tensor([[100, 100], [100, 100]])
    assert ceed.mixed_labels(teacher, shown).tolist() == [[100, 120], [100, 100]]


def test_a_teacher_that_does_not_suit_is_refused(run, tmp_path):
    other = write_tiny_policy(tmp_path / "other", replace(SHAPE, cameras=["wrist"]))
    with pytest.raises(OptionError, match=r"cameras \['front'\].* has \['wrist'\]"):
        ceed.train(replace(run, model=replace(run.model, model=other)))
    with pytest.raises(OptionError, match="not 'openvla/openvla-7b'"):
        ceed.train(replace(run, model=replace(run.model, model="openvla/openvla-7b")))
