import platform
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from foretell import OptionError
from foretell.kernels import select_backend
from foretell.kernels.native import build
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


def test_a_build_can_be_asked_for_and_is_never_replaced_by_another(unbuilt, monkeypatch):
    monkeypatch.setenv("FORETELL_KERNELS", "avx2")
    assert select_backend("cpu").name == "native (AVX2)"
    load_library.cache_clear()
    monkeypatch.setattr(build, "_load_compiled", lambda flags: SimpleNamespace(supported=lambda: 0))
    with pytest.raises(OptionError, match="avx2 cannot run here: the processor lacks"):
        select_backend("cpu")


def test_a_cache_that_cannot_be_written_does_not_cost_the_fast_path(unbuilt, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert select_backend("cpu").name.startswith("native")


def test_a_prebuilt_library_needs_no_compiler_and_serves_only_its_own_sources(unbuilt, monkeypatch, tmp_path):
    library = load_library("haswell")._name
    sources = shutil.copytree(build.SOURCES, tmp_path / "native")
    monkeypatch.setattr(build, "SOURCES", sources)
    monkeypatch.setenv("CC", "no-such-cc")
    shutil.copy(library, sources / build.library_name("avx2"))
    (sources / build.library_name("avx512")).write_text("a library that does not load")
    assert select_backend("cpu").name == "native (AVX2)"

    load_library.cache_clear()
    with (sources / "simd.h").open("a") as header:
        header.write("/* edited */")
    assert select_backend("cpu").name.startswith("torch")


@pytest.mark.parametrize("machine", ["aarch64", "arm64", "ARM64"])
def test_arm_keeps_away_from_fbgemm_even_where_it_is_torch_s_default(unbuilt, monkeypatch, machine):
    assert torch.backends.quantized.engine == "x86"
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(torch.ops.quantized, "linear_prepack", None)
    backend = select_backend("cpu")
    assert backend.name == "torch (weight-only)"
    x = torch.linspace(-1, 1, 128).view(2, 64)
    torch.testing.assert_close(backend.linear(torch.eye(64))(x), x, atol=0.01, rtol=0)


def test_callers_on_several_threads_share_the_workers():
    linear = select_backend("cpu", threads=4).linear(torch.randn(700, 256))
    inputs = [torch.randn(rows, 256) for rows in (1, 9, 150, 3)] * 50
    expected = [linear(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(linear, inputs), expected))
