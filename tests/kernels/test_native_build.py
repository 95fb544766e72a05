from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from foretell.kernels import select_backend
from foretell.kernels.native.build import load_library


@pytest.fixture
def unbuilt():
    load_library.cache_clear()
    yield
    load_library.cache_clear()


@pytest.mark.parametrize(
    ("compiler", "reason"), [("no-such-cc", "no C compiler"), ("false", "did not compile")]
)
def test_the_slower_path_is_announced_and_named(unbuilt, monkeypatch, caplog, compiler, reason):
    monkeypatch.setenv("CC", compiler)
    assert select_backend("cpu").name.startswith("torch")
    assert reason in caplog.text


def test_a_cache_that_cannot_be_written_does_not_cost_the_fast_path(unbuilt, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert select_backend("cpu").name.startswith("native")


def test_callers_on_several_threads_share_the_workers():
    linear = select_backend("cpu", threads=4).linear(torch.randn(700, 256))
    inputs = [torch.randn(rows, 256) for rows in (1, 9, 150, 3)] * 50
    expected = [linear(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(linear, inputs), expected))
