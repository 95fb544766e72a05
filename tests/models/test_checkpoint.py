"""Fetching a model. One that cannot be had is one line."""

import pytest

from foretell import ModelError
from foretell.models import checkpoint


@pytest.fixture
def served(monkeypatch, tmp_path):
    """The cache's folder for the commit that supplies a model's configuration."""
    folder = tmp_path / "snapshots" / ("1" * 40)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text('{"model_type": "whisper"}')
    monkeypatch.setattr(checkpoint, "hf_hub_download", lambda name, file: str(folder / file))
    return folder


def test_a_mirror_whose_newest_commit_is_not_the_one_that_it_holds(monkeypatch, served):
    def download(name, *, revision=None, **_):
        if revision != served.name:
            raise OSError("404 Not Found")
        return str(served)

    monkeypatch.setattr(checkpoint, "snapshot_download", download)
    assert checkpoint.Checkpoint("a/model").config == {"model_type": "whisper"}


@pytest.mark.parametrize("broken", [["snapshot_download"], ["snapshot_download", "hf_hub_download"]])
def test_a_download_that_breaks(monkeypatch, served, broken):
    def download(*_, **__):
        raise OSError("the connection was reset\nwith much more to say")

    for function in broken:
        monkeypatch.setattr(checkpoint, function, download)
    with pytest.raises(ModelError, match=r"the hub did not supply it: the connection was reset$"):
        checkpoint.Checkpoint("a/model")


def test_weights_that_were_cut_short(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_bytes(b"\xff\0\0\0\0\0\0\0{")
    with pytest.raises(ModelError, match=r"^cannot read model.safetensors of [^\n]*$"):
        checkpoint.Checkpoint(str(tmp_path)).names()
