"""A damaged file in the hub's cache is downloaded again, once."""

import hashlib
import json
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save
from tokenizers import Tokenizer, models

from foretell import ModelError
from foretell.models import hub_cache
from foretell.models.checkpoint import Checkpoint
from foretell.models.repository import Repository

COMMIT, SHARD = "1" * 40, "model-00001-of-00001.safetensors"
FILES = {
    "config.json": b'{"layers": 12}',
    "tokenizer.json": Tokenizer(models.WordLevel({"a": 0}, "a")).to_str().encode(),
    "model.safetensors.index.json": json.dumps({"weight_map": {"w": SHARD}}).encode(),
    SHARD: save({"w": np.ones(64, np.float32)}),
}
DAMAGE = {
    "truncated": lambda content: content[: len(content) // 2],
    "emptied": lambda content: b"",
    "one bit": lambda content: content[:-2] + bytes([content[-2] ^ 1]) + content[-1:],
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A cache that holds the model a/b, and a stand-in for downloads into it."""
    repository = tmp_path / "hub" / "models--a--b"
    snapshot = repository / "snapshots" / COMMIT
    for folder in (snapshot, repository / "blobs", repository / "refs"):
        folder.mkdir(parents=True)
    (repository / "refs" / "main").write_text(COMMIT)
    for file, content in FILES.items():
        in_git = hashlib.sha1(b"blob %d\0" % len(content) + content)
        blob = repository / "blobs" / (hashlib.sha256(content) if file == SHARD else in_git).hexdigest()
        blob.write_bytes(content)
        (snapshot / file).symlink_to(blob)
    hub = SimpleNamespace(snapshot=snapshot, files=dict(FILES), downloads=[])

    def download(name, file, revision, force_download):
        assert (name, revision, force_download) == ("a/b", COMMIT, True)
        hub.downloads.append(file)
        (snapshot / file).write_bytes(hub.files[file])

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub_cache, "hf_hub_download", download)
    return hub


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("file", FILES)
def test_only_the_damaged_file_is_downloaded_again(hub, file, damage):
    (hub.snapshot / file).write_bytes(DAMAGE[damage](FILES[file]))
    for _ in range(2):
        model = Checkpoint("a/b")
        assert (model.config, model["w"].sum(), model.tokenizer().token_to_id("a")) == ({"layers": 12}, 64, 0)
    assert hub.downloads == [file]


def test_a_file_is_hashed_once_and_again_after_it_changes(hub, monkeypatch):
    Checkpoint("a/b")
    hashed = []
    monkeypatch.setattr(hub_cache, "_matches_checksum", lambda path: hashed.append(path.name))
    Checkpoint("a/b")
    assert hashed == hub.downloads == []
    (hub.snapshot / "config.json").write_text("{}")
    Checkpoint("a/b")
    assert hashed == hub.downloads == ["config.json"]


def test_a_cache_without_links(hub):
    (hub.snapshot / SHARD).unlink()
    (hub.snapshot / SHARD).write_bytes(FILES[SHARD][:-1])
    assert Checkpoint("a/b")["w"].sum() == 64


def test_a_file_that_is_read_before_the_rest_of_its_model(hub):
    (hub.snapshot / "config.json").write_bytes(b"{")
    assert Repository("a/b").json("config.json") == {"layers": 12}


def test_a_second_bad_copy_is_an_error(hub):
    hub.files[SHARD] = b"cut"
    (hub.snapshot / SHARD).write_bytes(b"cut")
    with pytest.raises(ModelError, match="so is the copy that was downloaded"):
        Checkpoint("a/b")
    assert hub.downloads == [SHARD]


def test_offline_it_is_one_line(hub, monkeypatch):
    from huggingface_hub import hf_hub_download

    monkeypatch.setattr(hub_cache, "hf_hub_download", hf_hub_download)
    (hub.snapshot / SHARD).write_bytes(b"cut")
    with pytest.raises(ModelError, match=rf"^the cached {SHARD} of a/b is damaged, .*(?i:offline).*\Z"):
        Checkpoint("a/b")


def test_a_folder_is_never_touched(hub):
    (hub.snapshot / SHARD).write_bytes(b"cut")
    with pytest.raises(ModelError, match="cannot read"):
        Checkpoint(str(hub.snapshot))["w"]
    assert (hub.downloads, (hub.snapshot / SHARD).read_bytes()) == ([], b"cut")
