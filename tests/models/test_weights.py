import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from foretell import ModelError, OptionError
from foretell.models.checkpoint import Checkpoint, InMemoryCheckpoint
from foretell.models.weights import Weights, fingerprint
from tests.tiny_llama import write_tiny_llama


def test_matrices_are_stored_in_int8_and_the_rest_as_it_is(tmp_path):
    tensors = {"w": torch.randn(5, 3, 4), "b": torch.randn(5), "ids": torch.arange(7)}
    Weights("hybrid", "abc", {"languages": ["en"]}, {"data": "Zoë"}, tensors).save(tmp_path / "new" / "file")
    loaded = Weights.load(tmp_path / "new" / "file", "hybrid")
    assert (loaded.fingerprint, loaded.settings, loaded.about) == (
        "abc",
        {"languages": ["en"]},
        {"data": "Zoë"},
    )
    torch.testing.assert_close(loaded.tensors, tensors, atol=0.02, rtol=0)
    assert load_file(tmp_path / "new" / "file")["w"].dtype is torch.int8


def test_format_1_opens(tmp_path):
    facts = {"format": 1, "kind": "hybrid", "fingerprint": "abc", "settings": {}, "about": {}}
    stored = {"w": torch.tensor([[1, -2], [3, 4]], dtype=torch.int8), "w.scale": torch.tensor([0.5, 2.0])}
    save_file(stored, tmp_path / "file", {"foretell": json.dumps(facts)})
    assert Weights.load(tmp_path / "file", "hybrid").tensors["w"].tolist() == [[0.5, -1], [6, 8]]
    with pytest.raises(ModelError, match="from `foretell train hybrid`"):
        Weights.load(tmp_path / "file", "label-context")
    save_file(stored, tmp_path / "file", {"foretell": json.dumps(facts | {"format": 2})})
    with pytest.raises(ModelError, match="later Foretell"):
        Weights.load(tmp_path / "file", "hybrid")


def test_format_1_is_what_is_written(tmp_path):
    tensors = {"w": torch.tensor([[127.0, -3.0], [0.0, 63.5]]), "b": torch.tensor([0.25])}
    Weights("hybrid", "abc", {"a": 1}, {"data": "Us"}, tensors).save(tmp_path / "file")
    with safe_open(tmp_path / "file", "pt") as file:
        header = json.loads(file.metadata()["foretell"])
    assert header.pop("about") == {"data": "Us"}
    assert header == {"format": 1, "kind": "hybrid", "fingerprint": "abc", "settings": {"a": 1}}
    stored = {name: tensor.tolist() for name, tensor in load_file(tmp_path / "file").items()}
    assert stored == {"w": [[127, -3], [0, 127]], "w.scale": [1.0, 0.5], "b": [0.25]}


def test_the_fingerprint_of_format_1_never_changes():
    """Another value would make Foretell refuse every file that users have trained."""
    tensors = {
        f"{i}.{x}_proj.weight": torch.arange(5000.0) / (i + 1) + ord(x) for i in range(6) for x in "qkv"
    }
    assert fingerprint(InMemoryCheckpoint("model", {}, tensors, tensors.__getitem__)) == "7146234d00021574"


def test_a_cut_file_and_a_place_that_cannot_be_written_are_named(tmp_path):
    weights, path = Weights("hybrid", "abc", {}, {}, {"w": torch.randn(50, 50)}), tmp_path / "file"
    weights.save(path)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(ModelError, match="not a whole file"):
        Weights.load(path, "hybrid")
    with pytest.raises(OptionError, match="cannot write"):
        weights.save(path / "inside")


def test_the_fingerprint_follows_the_weights_and_not_the_name(tmp_path):
    a, b, c = (
        fingerprint(Checkpoint(write_tiny_llama(tmp_path / name, noise=noise)))
        for name, noise in (("a", 0), ("b", 0), ("c", 0.01))
    )
    assert a == b != c
