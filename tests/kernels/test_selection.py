import sys
from types import SimpleNamespace

import pytest
import torch

from foretell.api.errors import OptionError
from foretell.kernels import Backend, select_backend


@pytest.fixture
def cuda(monkeypatch):
    """torch as it answers with one sm_80 card. Choosing a back end allocates nothing."""
    monkeypatch.delenv("FORETELL_KERNELS", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=108)
    )


def test_cuda_gets_the_triton_backend(triton_backend, cuda):
    backend = select_backend(precision="fp16")
    assert (type(backend), backend.name, backend.device.type) == (
        type(triton_backend),
        triton_backend.name,
        "cuda",
    )


def test_the_torch_backend_can_be_asked_for(cuda, monkeypatch, caplog):
    monkeypatch.setenv("FORETELL_KERNELS", "torch")
    backend = select_backend()
    assert (type(backend), backend.name, backend.precision, caplog.text) == (Backend, "torch", "bf16", "")


def test_a_missing_triton_is_announced(cuda, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "foretell.kernels.triton.backend", raising=False)
    assert select_backend().name == "torch"
    assert "Triton cannot be imported" in caplog.text


@pytest.mark.parametrize("triton_backend", ["interpreter"], indirect=True)
@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_the_interpreter_refuses_a_precision_that_it_would_get_wrong(triton_backend, precision):
    with pytest.raises(OptionError, match=precision):
        type(triton_backend)(triton_backend.device, precision, 1)
