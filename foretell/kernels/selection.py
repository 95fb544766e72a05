"""Choosing the device, precision and back end, once, when a model is loaded."""

import logging
import os
import re

import torch

from foretell.api.errors import OptionError
from foretell.api.options import Precision
from foretell.kernels.backend import Backend
from foretell.kernels.native.backend import NativeBackend
from foretell.kernels.native.build import VARIANTS, BuildError, load_library

logger = logging.getLogger(__name__)


def select_backend(
    device: str = "auto", precision: Precision | None = None, threads: int | None = None
) -> Backend:
    """The fastest back end that runs here, unless `FORETELL_KERNELS` names `torch` or a build of the C."""
    requested = os.environ.get("FORETELL_KERNELS") or "auto"
    if requested not in (choices := ("auto", "torch", *VARIANTS)):
        raise OptionError(f"FORETELL_KERNELS must be one of {', '.join(choices)}, not {requested!r}")
    torch_device = _choose_device(device)
    threads = threads or _cpu_count()
    if torch_device.type == "cuda":
        return _cuda_backend(torch_device, precision, threads, triton=requested != "torch")

    precision = precision or "int8"
    if precision == "int8" and requested != "torch":
        try:
            return NativeBackend(load_library() if requested == "auto" else load_library(requested), threads)
        except BuildError as error:
            if requested != "auto":
                raise OptionError(f"FORETELL_KERNELS={requested} cannot run here: {error}") from error
            logger.warning("Using torch's slower int8 kernels: %s", error)
    return Backend(torch_device, precision, threads)


def _cuda_backend(device: torch.device, precision: Precision | None, threads: int, triton: bool) -> Backend:
    if precision == "int8":
        raise OptionError("int8 runs on a CPU only; on CUDA choose bf16, fp16 or fp32")
    precision = precision or ("bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16")
    # From Hopper on, torch prefers cuDNN's attention, which builds a plan for each new shape. The encoders'
    # lengths nearly always differ. torch has this switch only for the whole process.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if triton:
        try:
            from foretell.kernels.triton.backend import TritonBackend

            backend = TritonBackend(device, precision, threads)
            backend.try_kernel()
        except Exception as error:  # Triton, its C compiler and the driver share no base class
            logger.warning("Using torch's slower kernels, because Triton cannot run here: %s", error)
        else:
            backend.uses_graphs = os.environ.get("FORETELL_CUDA_GRAPHS") == "1"
            return backend
    return Backend(device, precision, threads)


def _choose_device(name: str) -> torch.device:
    """A card is used only if it can compute. torch also lists one that is full, or too old for its build."""
    if name == "auto":
        name = os.environ.get("FORETELL_DEVICE") or name
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    match = re.fullmatch(r"auto|cuda(?::(\d+))?", name)
    if match is None:
        raise OptionError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if (index := int(match[1] or 0)) >= (count := torch.cuda.device_count()):
        raise OptionError(f"device {name} is not available: torch sees {count} CUDA devices")
    device = torch.device("cuda", index)
    try:
        ones = torch.ones(8, 8, device=device)
        (ones @ ones).sum().item()
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        if name != "auto":
            raise OptionError(f"device {name} cannot compute: {reason}") from error
        logger.warning("Using the CPU, because the GPU cannot compute: %s", reason)
        return torch.device("cpu")
    return device


def _cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
