"""A simulated CUDA device, for finding on a CPU the faults that would show only on a GPU.

Its tensors are CPU tensors that say that they are on `cuda:0`, so the code takes its CUDA branches. The
simulator enforces what CUDA would: operators and kernels refuse tensors from the host, numpy refuses those
from the device, and a graph replays the very arguments that it captured. It also records each wait for the
device. Triton's kernels are interpreted. It shows nothing about races, speed or a GPU's rounding.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch import Tensor
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import create_function_from_signature

CUDA = torch.device("cuda", 0)

_FREE_BYTES = 96 << 20
_READS = {"tolist", "item", "nonzero", "equal", "__bool__", "__int__", "__float__", "__index__"}
_INDEXING = {"__getitem__", "__setitem__"}


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _on_device(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "simulated")


def _check_alignment(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> None:
    """SDPA's fused kernels read 16 bytes at a time. torch copies a mask only if its strides are unaligned."""
    read = [q, k, v]
    if mask is not None and mask.is_floating_point() and not any(step % 8 for step in mask.stride()[:-1]):
        read.append(mask)
    if any(tensor.storage_offset() * tensor.element_size() % 16 for tensor in read):
        raise RuntimeError("an input of scaled_dot_product_attention is not correctly aligned")


class _Graph(list[tuple[Callable[[], Any], Any]]):
    """Each captured call, with the tensors that it returned."""

    def replay(self) -> None:
        with torch._C.DisableTorchFunction():
            for call, outputs in self:
                for output, new in zip(_tensors(outputs), _tensors(call()), strict=True):
                    if output.data_ptr() != new.data_ptr():
                        output.copy_(new)


class Simulator(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.waits: list[str] = []
        """The operators that made the host wait for the device: reads, and uploads that block."""
        self._graph: _Graph | None = None
        self._variants: set[object] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, dict(kwargs or {})
        tensors = _tensors([args, [*kwargs.values()]])
        on_device = any(map(_on_device, tensors))
        if name == "__get__" and on_device:
            answers = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            return answers[key] if (key := func.__self__.__name__) in answers else func(*args)
        if name in ("to", "cpu"):
            return self._move(*args, **kwargs) if name == "to" else self._move(args[0], "cpu")
        if kwargs.get("device") is not None and name != "_parse_to":
            if on_device := torch.device(kwargs["device"]).type == "cuda":
                kwargs["device"] = "cpu"
                if name in ("tensor", "as_tensor") and not any(map(_on_device, tensors)):
                    return self._move(func(*args, **kwargs), CUDA)
        elif on_device and name not in ("__set__", "_has_compatible_shallow_copy_type"):
            self._check(name, args, kwargs, tensors)
            on_device = name != "copy_"  # which leaves its destination where it is
        result = func(*args, **kwargs)
        if on_device:
            for tensor in _tensors(result):
                tensor.untyped_storage().simulated = True
            if self._graph is not None:
                self._graph.append((partial(func, *args, **kwargs), result))
        return result

    def _check(self, name: str, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> None:
        """Raise or wait where CUDA would, for an operator with at least one tensor on the device."""
        host = [tensor for tensor in tensors if tensor.ndim and not _on_device(tensor)]
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in _INDEXING:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            if not _on_device(args[0]) and any(map(_on_device, _tensors(index))):
                raise RuntimeError("the indices of a CPU tensor must be on the CPU")
            masked = any(tensor.dtype is torch.bool for tensor in _tensors(index))
            listed = any(isinstance(part, list) for part in index)
            # One number is copied into one element. Into more, it is filled by a kernel.
            copied = name == "__setitem__" and not _tensors(args[2]) and not args[0][args[1]].ndim
            if host or masked or listed or copied:
                self._wait(name)
        elif name == "copy_":
            if host:
                self._wait(name, blocking=not kwargs.get("non_blocking"))
        elif host:
            raise RuntimeError(f"{name} expected all tensors on cuda:0, and one of {[*host[0].shape]} is not")
        elif name in _READS:
            self._wait(name)
        elif name == "scaled_dot_product_attention":
            _check_alignment(*tensors)

    def _move(self, tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        source = target = _on_device(tensor)
        if device is not None:
            target = device.type == "cuda" or any(map(_on_device, _tensors(args)))
        if source != target:
            self._wait("upload" if target else "read", blocking=source or not non_blocking)
        call = partial(tensor.to, dtype or tensor.dtype, copy=copy or source != target)
        moved: Tensor = call()
        if target:
            moved.untyped_storage().simulated = True
        if self._graph is not None:
            self._graph.append((call, moved))
        return moved

    def _wait(self, name: str, blocking: bool = True) -> None:
        if self._graph is not None:
            raise RuntimeError(f"{name} involves the host, and cannot be captured in a graph")
        if blocking:
            self.waits.append(name)

    @contextmanager
    def capture(self, graph: _Graph, *_: Any, **__: Any) -> Iterator[None]:
        self._graph = graph
        try:
            yield
        finally:
            self._graph = None

    def launch(
        self, run: Callable[..., None], kernel: Any, *args: Any, grid: Any, warmup: bool, **options: Any
    ) -> None:
        """Interpret a kernel. Where Triton's own rules would compile it, the compiler's hook is called."""
        with torch._C.DisableTorchFunction():
            if not all(map(_on_device, _tensors(args))):
                raise ValueError(f"{kernel.fn.__name__} was given a CPU tensor")
            if (variant := (kernel, repr(_binder(kernel)(*args, **options)[1:]))) not in self._variants:
                self._variants.add(variant)
                if hook := triton.knobs.runtime.jit_cache_hook:
                    hook(repr=f"{kernel.fn.__name__}{variant[1]}")
            call = partial(_interpret, partial(run, kernel, grid=grid, warmup=warmup), args)
            call()
        if self._graph is not None:
            self._graph.append((call, None))


@cache
def _binder(kernel: Any) -> Any:
    jitted = triton.JITFunction(kernel.fn, **kernel.kwargs)
    return create_function_from_signature(
        jitted.signature, jitted.params, make_backend(GPUTarget("cuda", 90, 32))
    )


def _interpret(run: Callable[..., None], args: tuple[Any, ...]) -> None:
    """The interpreter cannot multiply bf16, so it gets fp32 copies with the same strides."""
    wide = {
        index: torch.empty_strided(arg.shape, arg.stride()).copy_(arg)
        for index, arg in enumerate(args)
        if isinstance(arg, Tensor) and arg.dtype is torch.bfloat16
    }
    run(*(wide.get(index, arg) for index, arg in enumerate(args)))
    for index, tensor in wide.items():
        args[index].copy_(tensor)


@contextmanager
def simulate_cuda() -> Iterator[Simulator]:
    """On this thread and those started meanwhile. Set TRITON_INTERPRET=1 before importing Triton."""
    simulator, run_thread, run_kernel = Simulator(), threading.Thread.run, InterpretedFunction.run

    def run_in_simulator(thread: threading.Thread) -> None:
        with simulator:
            run_thread(thread)

    answers = {
        **{"is_available": True, "device_count": 1, "get_device_capability": (9, 0)},
        **{"get_device_name": "A simulated GPU", "mem_get_info": (_FREE_BYTES, _FREE_BYTES)},
        "get_device_properties": SimpleNamespace(multi_processor_count=1),
        **dict.fromkeys(("synchronize", "empty_cache", "graph_pool_handle", "Stream")),
        **dict.fromkeys(("device", "device_of", "stream"), nullcontext()),
    }
    cuda = {name: lambda *_, answer=answer: answer for name, answer in answers.items()}
    with ExitStack() as stack:
        for context in (
            patch.multiple(torch.cuda, **cuda, CUDAGraph=_Graph, graph=simulator.capture),
            patch.object(threading.Thread, "run", run_in_simulator),
            patch.object(InterpretedFunction, "run", lambda *a, **k: simulator.launch(run_kernel, *a, **k)),
            patch("foretell.kernels.triton.backend.INTERPRETED", False),
            simulator,
        ):
            stack.enter_context(context)
        yield simulator
