"""Ahead-of-time compilation catches type errors that the interpreter lets through; it runs nothing."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED_BYTES = 99 * 1024
"""What a block may have on sm_86 and sm_89, the least of any card from sm_80 on."""


@pytest.fixture(scope="module")
def compilers():
    """A process for each architecture, side by side, with the interpreter off."""
    pytest.importorskip("triton", reason="Triton is not installed on this platform")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_kernels"]
    processes = {
        architecture: subprocess.Popen(
            [*command, str(architecture)], cwd=ROOT, env=environment, stdout=subprocess.PIPE
        )
        for architecture in (80, 90)
    }
    yield processes
    for process in processes.values():
        with process:
            process.kill()


@pytest.mark.parametrize("architecture", [80, 90], ids="sm_{}".format)
def test_every_kernel_compiles_and_fits(compilers, architecture):
    output, _ = compilers[architecture].communicate()
    assert compilers[architecture].returncode == 0
    compiled = json.loads(output)

    source = "".join(path.read_text() for path in (ROOT / "foretell/kernels/triton").glob("*.py"))
    jitted = re.findall(r"@triton\.jit.*?\ndef (\w+)", source, re.DOTALL)
    assert {kernel["name"] for kernel in compiled} == {
        name for name in jitted if re.search(rf"\b{name}\[", source)
    }
    assert {k["dtype"] for k in compiled if k["name"] == "attention_kernel"} == {
        "torch.bfloat16",
        "torch.float16",
        "torch.float32",
    }
    for kernel in compiled:
        assert kernel["cubin"] > 0 and kernel["shared"] <= SHARED_BYTES and not kernel["tf32"], kernel
