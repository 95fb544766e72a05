import sys
from pathlib import Path

import pytest

from benchmarks.kernels.__main__ import main
from benchmarks.kernels.cases import KERNELS

ROOT = Path(__file__).parents[2]


def test_without_a_gpu_it_says_so_and_gives_no_figure(monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["benchmarks.kernels"])
    with pytest.raises(SystemExit, match="no CUDA GPU"):
        main()
    assert not capsys.readouterr().out


@pytest.mark.parametrize("name", [kernel.__name__ for kernel in KERNELS])
def test_a_kernel_has_one_name(name):
    files = (
        f"foretell/kernels/torch/{name}.py",
        f"foretell/kernels/triton/{name}.py",
        f"tests/kernels/test_{name}.py",
    )
    assert all((ROOT / file).exists() for file in files)
