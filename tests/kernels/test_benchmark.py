import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.kernels.cases import KERNELS

ROOT = Path(__file__).parents[2]


def benchmark(*arguments):
    command, environment = (
        [sys.executable, "-m", "benchmarks.kernels", *arguments],
        {"CUDA_VISIBLE_DEVICES": ""},
    )
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)


def test_without_a_gpu_it_says_so_and_gives_no_figure():
    result = benchmark()
    assert (result.returncode, result.stdout) == (1, "")
    assert "no CUDA GPU" in result.stderr


def test_the_smoke_run_times_every_kernel_and_judges_no_target():
    pytest.importorskip("triton", reason="Triton is not installed on this platform")
    result = benchmark("--smoke")
    assert result.returncode == 0, result.stderr
    assert all(f"\n{kernel.__name__}: " in result.stdout for kernel in KERNELS)
    assert re.findall(r"Target .*: (.*)", result.stdout) == ["not judged without a GPU"] * 4


@pytest.mark.parametrize("name", [kernel.__name__ for kernel in KERNELS])
def test_a_kernel_has_one_name(name):
    files = (
        f"foretell/kernels/{name}.py",
        f"foretell/kernels/triton/{name}.py",
        f"tests/kernels/test_{name}.py",
    )
    assert all((ROOT / file).exists() for file in files)
