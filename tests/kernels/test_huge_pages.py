"""Layers that are moved to huge pages give the same bits, and need their old memory no longer."""

import mmap

import pytest
import torch

from foretell.kernels import LinearWeights, Norm, Rounding
from foretell.kernels.native import huge_pages
from foretell.kernels.native.backend import NativeBackend
from foretell.kernels.native.build import load_library

pytestmark = pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="only Linux has them")


@pytest.fixture
def layers():
    torch.manual_seed(0)
    backend, norm = NativeBackend(load_library(), 1), Norm(torch.rand(1000), torch.rand(1000), 1e-5)
    roundings = None, Rounding(block_scales=True), Rounding(rescore=True)
    weights = (
        LinearWeights(torch.randn(700, 1000), torch.randn(700), norm, None, each) for each in roundings
    )
    return [backend.packed_linear(backend.pack_linear(each)) for each in weights]


@pytest.fixture
def setting(tmp_path, monkeypatch):
    monkeypatch.setattr(huge_pages, "_SETTING", path := tmp_path / "enabled")
    path.write_text("always [madvise] never")
    return path


@pytest.mark.skipif(not huge_pages._SETTING.exists(), reason="this kernel has none")
def test_moved_layers_give_the_same_bits_at_the_same_address(layers, setting):
    x = torch.randn(7, 1000)
    before, old = [(layer(x), layer.address) for layer in layers], [layer.packed for layer in layers]
    huge_pages.move_to_huge_pages(layers)
    for packed in old:
        packed.zero_()
    for layer, (output, address) in zip(layers, before, strict=True):
        assert torch.equal(layer(x), output) and layer.address == address


@pytest.mark.parametrize("cause", ["turned off", "absent", "too large"])
def test_weights_stay_shared_where_a_copy_would_not_pay(layers, setting, monkeypatch, cause):
    if cause == "turned off":
        setting.write_text("always madvise [never]")
    elif cause == "absent":
        setting.unlink()
    else:
        monkeypatch.setattr(huge_pages, "MAX_BYTES", 3 << 20)
    before = [layer.packed.data_ptr() for layer in layers]
    huge_pages.move_to_huge_pages(layers)
    assert [layer.packed.data_ptr() for layer in layers] == before
