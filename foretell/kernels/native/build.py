"""Compiling the C kernels, for a wheel or for this processor.

hatch_build.py runs this file before any dependency is installed, so it imports only the standard library.
"""

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

SOURCES = Path(__file__).parent
# The builds that a wheel carries, fastest first, with the compiler flags that select their instructions.
VARIANTS = {
    "avx512-vnni": ["-march=cascadelake"],
    "avx512": ["-march=skylake-avx512"],
    "avx2-vnni": ["-march=haswell", "-mavxvnni"],
    "avx2": ["-march=haswell"],
}
# Without contraction, a row's result does not depend on which unrolled copy of a loop computed it.
_FLAGS = [
    "-O2",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-shared",
    "-fPIC",
    "-pthread",
]


class BuildError(Exception):
    """The kernels cannot be built here. The message says why."""


def library_name(variant: str) -> str:
    """A library's file name. It has a hash of the sources, so a build of other sources is never found."""
    digest = hashlib.sha256(" ".join(_FLAGS).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    return f"kernels-{variant}-{digest.hexdigest()[:16]}.so"


def compiler_fingerprint(flags: list[str]) -> str:
    """A hash of the predefined macros, which name the compiler and every instruction set that it will use."""
    command = _command(flags)
    macros = _run([*command, "-dM", "-E", "-x", "c", os.devnull])
    return hashlib.sha256(macros + " ".join(command).encode()).hexdigest()[:16]


def compile_library(flags: list[str], path: Path) -> None:
    command = _command(flags)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        built = Path(scratch, path.name)
        _run([*command, *map(str, sorted(SOURCES.glob("*.c"))), "-o", str(built), "-lm"])
        built.replace(path)  # atomic, for replicas that start together


def _command(flags: list[str]) -> list[str]:
    if platform.machine() != "x86_64":
        raise BuildError(f"the C kernels need Linux or macOS on x86-64, and this is {platform.machine()}")
    return [*shlex.split(os.environ.get("CC") or "cc"), *flags, *_FLAGS]


def _run(command: list[str]) -> bytes:
    try:
        return subprocess.run(command, capture_output=True, check=True).stdout
    except OSError as error:
        raise BuildError(f"there is no C compiler ({command[0]}); install gcc or clang") from error
    except subprocess.CalledProcessError as error:
        lines = error.stderr.decode(errors="replace").splitlines() or ["no message"]
        reason = next((line for line in lines if "error" in line), lines[0])
        raise BuildError(f"the C kernels did not compile: {reason}") from error
