import re
import sys
from pathlib import Path

import pytest
import torch

from foretell.api.errors import OptionError
from foretell.kernels import Backend, select_backend


@pytest.fixture(autouse=True)
def no_requests(monkeypatch):
    for name in ("FORETELL_KERNELS", "FORETELL_DEVICE", "FORETELL_CUDA_GRAPHS"):
        monkeypatch.delenv(name, raising=False)


def test_cuda_gets_the_triton_backend_without_graphs_or_cudnn_s_attention(cuda):
    backend = select_backend()
    assert (backend.name, backend.device.type, backend.uses_graphs) == ("triton", "cuda", False)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_the_torch_backend_can_be_asked_for(cuda, monkeypatch, caplog):
    monkeypatch.setenv("FORETELL_KERNELS", "torch")
    backend = select_backend()
    assert (type(backend), backend.name, backend.precision, caplog.text) == (Backend, "torch", "bf16", "")


def test_a_missing_triton_is_announced(cuda, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "foretell.kernels.triton.backend", None)
    assert select_backend().name == "torch"
    assert "Triton cannot run here" in caplog.text


def fail(message):
    def raise_error(*_, **__):
        raise RuntimeError(message)

    return raise_error


def test_a_triton_that_cannot_compile_is_announced(cuda, monkeypatch, caplog):
    monkeypatch.setattr("triton.runtime.KernelInterface.__getitem__", fail("Failed to find C compiler"))
    assert select_backend().name == "torch"
    assert "Failed to find C compiler" in caplog.text


def test_a_card_that_cannot_compute_is_left_with_a_warning_or_refused_if_it_was_named(
    cuda, monkeypatch, caplog
):
    monkeypatch.setattr(torch.Tensor, "__matmul__", fail("no kernel image is available\nAdvice"))
    assert select_backend(precision="fp32").device.type == "cpu"
    assert "no kernel image is available" in caplog.text
    with pytest.raises(OptionError, match=r"cuda cannot compute: no kernel image is available$"):
        select_backend("cuda")


def test_the_cuda_image_never_falls_back_to_the_cpu(monkeypatch):
    dockerfile = (Path(__file__).parents[2] / "deploy" / "Dockerfile.cuda").read_text()
    monkeypatch.setenv(*re.search(r"^ENV (FORETELL_DEVICE)=(\w+)", dockerfile, re.MULTILINE).groups())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(OptionError, match="torch sees 0 CUDA devices"):
        select_backend()
    assert select_backend("cpu", "fp32").device.type == "cpu"


@pytest.mark.parametrize("triton_backend", ["interpreter"], indirect=True)
@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_the_interpreter_refuses_a_precision_that_it_would_get_wrong(triton_backend, precision):
    with pytest.raises(OptionError, match=precision):
        type(triton_backend)(triton_backend.device, precision, 1)
