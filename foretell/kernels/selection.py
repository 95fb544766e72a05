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
    torch_device = _parse_device(device)
    threads = threads or _cpu_count()
    if torch_device.type == "cuda":
        if precision == "int8":
            raise OptionError("int8 runs on a CPU only; on CUDA choose bf16, fp16 or fp32")
        precision = precision or (
            "bf16" if torch.cuda.get_device_capability(torch_device) >= (8, 0) else "fp16"
        )
        if requested != "torch":
            try:
                from foretell.kernels.triton.backend import TritonBackend
            except ImportError as error:
                logger.warning("Using torch's slower kernels, because Triton cannot be imported: %s", error)
            else:
                return TritonBackend(torch_device, precision, threads)
        return Backend(torch_device, precision, threads)

    precision = precision or "int8"
    if precision == "int8" and requested != "torch":
        try:
            return NativeBackend(load_library() if requested == "auto" else load_library(requested), threads)
        except BuildError as error:
            if requested != "auto":
                raise OptionError(f"FORETELL_KERNELS={requested} cannot run here: {error}") from error
            logger.warning("Using torch's slower int8 kernels: %s", error)
    return Backend(torch_device, precision, threads)


def _parse_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if match is None:
        raise OptionError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    index = int(match[1] or 0)
    if index >= torch.cuda.device_count():
        raise OptionError(
            f"device {name} is not available: torch sees {torch.cuda.device_count()} CUDA devices"
        )
    return torch.device("cuda", index)


def _cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
