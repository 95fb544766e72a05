"""A model that cannot be had is one line."""

import pytest

from foretell import ModelError
from foretell.models import checkpoint


def test_a_download_that_breaks(monkeypatch):
    def download(*_, **__):
        raise OSError("the connection was reset\nwith much more to say")

    monkeypatch.setattr(checkpoint, "snapshot_download", download)
    with pytest.raises(ModelError, match=r"the hub did not supply it: the connection was reset$"):
        checkpoint.Checkpoint("a/model")


def test_weights_that_were_cut_short(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_bytes(b"\xff\0\0\0\0\0\0\0{")
    with pytest.raises(ModelError, match=r"^cannot read model.safetensors of [^\n]*$"):
        checkpoint.Checkpoint(str(tmp_path)).names()
