"""Packed layers are mapped from disk, and nothing that happens to the cache changes a result."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from foretell.kernels import Norm, TreeBatch, select_backend
from foretell.kernels.native.backend import NativeBackend
from foretell.kernels.native.build import load_library
from foretell.models import weight_cache
from foretell.models.checkpoint import Checkpoint
from foretell.models.layers import Loader
from foretell.models.llama import Llama
from tests.tiny_llama import write_tiny_llama

X = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def cache(monkeypatch, tmp_path):
    load_library(), load_library("haswell")  # from the real cache
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(weight_cache, "MIN_CHECKPOINT_BYTES", 1)
    monkeypatch.setattr(weight_cache, "MIN_FREE_BYTES", 0)
    return tmp_path / "foretell" / "weights"


def write(folder, seed=0):
    """Writes a checkpoint of one layer, and returns that layer's output."""
    torch.manual_seed(seed)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text("{}")
    tensors = {"fc.weight": torch.randn(70, 64), "fc.bias": torch.randn(70)}
    save_file(tensors, folder / "model.safetensors")
    return select_backend("cpu").linear(*tensors.values())(X)


def load(folder, backend=None, **options):
    return Loader(Checkpoint(str(folder)), backend or select_backend("cpu"), "").linear("fc", **options)


def test_a_second_start_reads_no_weights(cache, tmp_path, monkeypatch):
    expected = write(tmp_path / "model")
    assert torch.equal(load(tmp_path / "model")(X), expected)
    monkeypatch.setattr(Checkpoint, "__getitem__", None)
    assert torch.equal(load(tmp_path / "model")(X), expected)


def test_a_small_checkpoint_is_not_cached(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_cache, "MIN_CHECKPOINT_BYTES", 1 << 20)
    write(tmp_path / "model")
    load(tmp_path / "model")
    assert not cache.exists()


def test_new_weights_of_the_same_size_and_date_replace_the_old(cache, tmp_path):
    folder = tmp_path / "model"
    first, stat = write(folder), (folder / "model.safetensors").stat()
    running = load(folder)
    second = write(folder, seed=1)
    os.utime(folder / "model.safetensors", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert torch.equal(load(folder)(X), second)
    assert len([*cache.iterdir()]) == 1
    assert torch.equal(running(X), first)


def test_each_norm_activation_and_layout_has_its_own_file(cache, tmp_path):
    write(tmp_path / "model")
    gain = torch.ones(64)
    norms = [
        Norm(gain, None, 1e-5),
        Norm(2 * gain, None, 1e-5),
        Norm(gain, gain, 1e-5),
        Norm(gain, None, 1.0),
    ]
    variants = [{}, {"activation": "gelu"}, *({"norm": norm} for norm in norms)]
    backends = {b.name: b for b in (select_backend("cpu"), NativeBackend(load_library("haswell"), 1))}
    tensors = Checkpoint(str(tmp_path / "model"))
    for backend in backends.values():
        for options in variants:
            expected = backend.linear(tensors["fc.weight"], tensors["fc.bias"], **options)(X)
            assert torch.equal(load(tmp_path / "model", backend, **options)(X), expected)
    assert len([*cache.iterdir()]) == len(backends) * len(variants)


DAMAGE = {
    "emptied": lambda content: b"",
    "truncated": lambda content: content[:4096],
    "one byte short": lambda content: content[:-1],
    "zeroed": lambda content: bytes(len(content)),
    "one bit": lambda content: bytes([content[0] ^ 1]) + content[1:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_written_again(cache, tmp_path, damage):
    expected = write(tmp_path / "model")
    load(tmp_path / "model")
    [path] = cache.iterdir()
    content = path.read_bytes()
    path.write_bytes(DAMAGE[damage](content))
    assert torch.equal(load(tmp_path / "model")(X), expected)
    assert path.read_bytes() == content


@pytest.mark.parametrize("fault", ["no folder", "nearly full", "full"])
def test_a_cache_that_cannot_be_written_is_one_warning(cache, tmp_path, monkeypatch, fault):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    expected, warnings = write(tmp_path / "model"), []
    monkeypatch.setattr(weight_cache.logger, "warning", lambda *message: warnings.append(message))
    if fault == "no folder":
        cache.parent.touch()
    elif fault == "nearly full":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    else:
        monkeypatch.setattr("pathlib.Path.write_bytes", refuse)
    loader = Loader(Checkpoint(str(tmp_path / "model")), select_backend("cpu"), "")
    assert all(torch.equal(loader.linear("fc")(X), expected) for _ in range(2))
    assert len(warnings) == 1 and not [*cache.glob("*")]


def test_replicas_that_start_together(cache, tmp_path):
    expected = write(tmp_path / "model")
    # As in a replica, torch gets no threads of its own. Several spinning teams of them can stall two cores.
    with ThreadPoolExecutor(4, initializer=select_backend("cpu").claim_threads) as pool:
        layers = [*pool.map(load, [tmp_path / "model"] * 4)]
    assert all(torch.equal(layer(X), expected) for layer in layers)
    assert len([*cache.iterdir()]) == 1


def test_the_least_recently_used_files_go(cache, tmp_path, monkeypatch):
    def start(name, days_ago):
        before = {*cache.glob("*")}
        write(tmp_path / name), load(tmp_path / name)
        [path] = {*cache.iterdir()} - before
        os.utime(path, (0, path.stat().st_mtime - days_ago * 86400))
        return path

    stale, old = start("stale", 31), start("old", 2)
    assert not stale.exists()
    used = start("used", 3)
    load(tmp_path / "used")
    monkeypatch.setattr(weight_cache, "MAX_CACHE_BYTES", used.stat().st_size)
    new = start("new", 0)
    assert {*cache.iterdir()} == {used, new} and not old.exists()


def test_a_llama_is_calibrated_alike_whichever_layers_are_cached(cache, tmp_path):
    def logits():
        model = Llama(Checkpoint(str(tmp_path / "model")), select_backend("cpu"), 16)
        batch = TreeBatch([[-1, 0, 1]], [0], [0], model.backend.device)
        return model.logits(model.forward([model.reserve(8)], torch.tensor([1, 2, 3]).int(), batch).hidden)

    write_tiny_llama(tmp_path / "model")
    expected = logits()
    for path in [*cache.iterdir()]:
        path.unlink()
        assert torch.equal(logits(), expected) and path.exists()
