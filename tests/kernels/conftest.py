"""The tiers. A test that takes `backend` runs on the torch back end, on interpreted Triton, and on a GPU.

Triton either interprets or compiles in a process. Without a GPU it interprets. With one it compiles, and
TRITON_INTERPRET=1 runs the interpreter's tier instead.
"""

import os
import sys
import warnings

import pytest
import torch

from foretell.kernels import Backend
from foretell.kernels.native.backend import NativeBackend
from foretell.kernels.native.build import BuildError, load_library
from tests.kernels.cases import CPU, Guards, poison

TRITON = ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)]

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"

if INTERPRETING and "triton" in sys.modules:
    # Another test module has imported Triton already, and so its library, such as tl.sum, is set to compile.
    from triton.runtime import JITFunction, interpreter

    JITFunction.__call__ = lambda self, *args, **kwargs: interpreter.InterpretedFunction(self.fn)(
        *args, **kwargs
    )


def make_backend(tier):
    if tier == "torch":
        return Backend(CPU, "fp32", 1)
    if tier in ("native", "haswell"):
        try:
            return NativeBackend(load_library(tier), 2)
        except BuildError as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(str(error))
    if tier == "gpu" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if (tier == "interpreter") != INTERPRETING:
        pytest.skip(f"Triton is {'interpreting' if INTERPRETING else 'compiling'}; see TRITON_INTERPRET")
    pytest.importorskip("triton", reason="Triton is not installed on this platform")
    from foretell.kernels.triton.backend import TritonBackend

    return TritonBackend(CPU if INTERPRETING else torch.device("cuda", 0), "fp32", 1)


@pytest.fixture(scope="session")
def torch_backend():
    return make_backend("torch")


@pytest.fixture(scope="session", params=TRITON)
def triton_backend(request):
    return make_backend(request.param)


@pytest.fixture(scope="session", params=["torch", "native", "haswell"])
def cpu_backend(request):
    return make_backend(request.param)


@pytest.fixture(scope="session", params=["torch", *TRITON])
def backend(request):
    return make_backend(request.param)


@pytest.fixture(scope="session", params=["torch", TRITON[1]])
def fast_backend(request):
    """For tests of thousands of samples. The interpreter is too slow, so it is compared with torch."""
    return make_backend(request.param)


@pytest.fixture(params=["simulated", TRITON[1]])
def cuda(request):
    """A CUDA device for the test. Its value is a function that counts the host's waits for it so far."""
    make_backend("gpu" if request.param == "gpu" else "interpreter")  # skips a tier that cannot run
    if request.param == "simulated":
        from benchmarks.gpu.simulator import simulate_cuda

        with simulate_cuda() as simulator:
            yield lambda: len(simulator.waits)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        yield lambda: sum("called a synchronizing CUDA" in str(warning.message) for warning in caught)
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture
def launches(triton_backend, monkeypatch):
    """The name and grid of each Triton kernel that is launched during the test."""
    from triton.runtime import KernelInterface

    seen, launcher = [], KernelInterface.__getitem__

    def record(kernel, grid):
        seen.append((kernel.fn.__name__, grid))
        return launcher(kernel, grid)

    monkeypatch.setattr(KernelInterface, "__getitem__", record)
    return seen


@pytest.fixture(autouse=True)
def guarded_outputs(request, monkeypatch):
    """Put margins around what the Triton back end allocates, and check afterwards that they are untouched."""
    guards, allocate = Guards(), torch.Tensor.new_empty
    tiers = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    if tiers.get("triton_backend", tiers.get("backend")) in ("interpreter", "gpu"):

        def new_empty(*args, **options):
            tensor = allocate(*args, **options)
            return guards.around(tensor.fill_(poison(tensor.dtype))) if tensor.numel() else tensor

        monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    yield
    guards.check()
