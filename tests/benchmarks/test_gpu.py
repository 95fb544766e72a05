import io
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from benchmarks.gpu.__main__ import Report
from benchmarks.gpu.comparison import Comparison
from benchmarks.gpu.wheels import WHEELS
from benchmarks.kernels.cases import KERNELS
from foretell.kernels import Backend
from tests.kernels.cases import CPU, Attention, make_batch

ROOT = Path(__file__).parents[2]


def test_the_smoke_run_passes_with_only_its_stated_wheels_and_judges_no_target(tmp_path):
    """It gives the project's code a stand-in for any other package, so it fails if it really needs one."""
    pytest.importorskip("triton", reason="Triton is not installed on this platform")
    command = ["make", "test-gpu", f"PYTHON={sys.executable}", f"ARGS=--smoke --output {tmp_path}/report"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    report = (tmp_path / "report").read_text()
    assert report in result.stdout
    for name in ("asr", "vlm", "vla", "tts"):
        assert f"{name} against torch: ok\ntriton on cuda:0 in bf16" in report
        assert f"{name} by streams: ok" in report
    assert "of conformer_block" in report  # Parakeet ran too
    assert all(f"\n{kernel.__name__}: " in report for kernel in KERNELS)
    assert set(re.findall(r"Target .*: (.*)", report)) == {"not judged without a GPU"}
    assert all(f"`{wheel}`" in (ROOT / "docs" / "gpu.md").read_text() for wheel in WHEELS.values())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_run_goes_on_past_an_error_a_crash_and_a_hang():
    report = Report(file := io.StringIO())
    report.run({"error": lambda: 1 / 0, "crash": lambda: os._exit(139), "fine": lambda: print("figures")}, 60)
    report.run({"hang": lambda: time.sleep(600)}, 0)
    assert report.failed == ["error", "crash", "hang"]
    assert "ZeroDivisionError" in file.getvalue() and "== fine: ok\nfigures" in file.getvalue()


def test_the_comparison_finds_a_kernel_that_ignores_the_tree_s_mask():
    backend, comparison = Backend(CPU, "bf16", 1), Comparison()
    chain = make_batch([[-1, 0, 1]])
    backend.tree_attention = lambda q, k, v, cache, _: Backend.tree_attention(q, k, v, cache, chain)
    comparison.attach(backend)
    for batch in (chain, make_batch([[-1, 0, 0]])):
        backend.tree_attention(*Attention.random(batch, 2, 1, 64, torch.bfloat16))
    assert (comparison.calls, comparison.mismatches) == ({"tree_attention": 2}, {"tree_attention": 1})
