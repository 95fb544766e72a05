"""Print what the figures depend on: the processor, the kernels that it gets, and the main versions."""

import platform
import re
from importlib.metadata import version
from pathlib import Path

from foretell.kernels import select_backend

if __name__ == "__main__":
    cpuinfo = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    backend = select_backend("cpu")
    print(f"{cpuinfo['model name']}, family {cpuinfo['cpu family']}, model {cpuinfo['model']}")
    print(f"{backend.threads} cores, {backend.precision}, {backend.name} kernels")
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "faster-whisper", "transformers"))
    print(f"Python {platform.python_version()}, {packages}")
