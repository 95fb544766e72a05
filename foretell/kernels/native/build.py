"""Compiling and loading the C kernels: the fastest of a wheel's builds that runs here, or else a new build.

hatch_build.py runs this file before any dependency is installed, so it imports only the standard library.
"""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from ctypes import c_int, c_long, c_void_p
from functools import cache
from pathlib import Path

logger = logging.getLogger(__name__)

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
_TYPES = {"p": c_void_p, "l": c_long, "i": c_int}
# Each function's arguments: p is a pointer, l a long and i an int.
_SIGNATURES = {
    "linear": "ppllppi",
    "tree_attention": "plpplpllllplpppi",
    "decoder": "pplpplplpplpppi",
    "eagle_step": "ppplplllppplpppi",
    "dense_attention": "pllppllllppi",
    "subsample": "ppllpi",
    "conformer_block": "ppplpi",
    "transducer_step": "ppppplppi",
    "argmax": "plllppi",
    "sample_draft": "pplpp",
    "slot_logits": "ppllppi",
    "draw_chain": "pppllplppi",
    "sample_top_k": "pllpppppppp",
}


class BuildError(Exception):
    """The kernels cannot be built here. The message says why."""


@cache
def load_library(architecture: str = "native") -> ctypes.CDLL:
    """`architecture` is one of `VARIANTS`, or a value for the compiler's `-march`."""
    library = _load_prebuilt([variant for variant in VARIANTS if architecture in ("native", variant)])
    if library is None:
        library = _load_compiled(VARIANTS.get(architecture, [f"-march={architecture}"]))
    if not library.supported():
        raise BuildError(f"the processor lacks the instructions of the {architecture} build")
    for name, signature in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype = [_TYPES[code] for code in signature], None
    return library


def _load_prebuilt(variants: list[str]) -> ctypes.CDLL | None:
    for variant in variants:
        try:
            library = ctypes.CDLL(str(SOURCES / library_name(variant)))
        except OSError:  # a checkout has none
            continue
        if library.supported():
            return library
    return None


def _load_compiled(flags: list[str]) -> ctypes.CDLL:
    # The name depends on the compiler and the processor, so machines can share a home folder.
    name = library_name(_compiler_fingerprint(flags))
    try:
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return _compile_once(flags, cache_home / "foretell" / name)
    except (OSError, RuntimeError) as reason:  # no home folder, or a read-only one, as containers have
        logger.warning("The C kernels cannot be cached, so each start compiles them: %s", reason)
        try:
            with tempfile.TemporaryDirectory() as folder:
                return _compile_once(flags, Path(folder, name))
        except OSError as error:
            raise BuildError(f"the C kernels cannot be loaded: {error}") from error


def _compile_once(flags: list[str], path: Path) -> ctypes.CDLL:
    if not path.exists():
        compile_library(flags, path)
    return ctypes.CDLL(str(path))


def library_name(variant: str) -> str:
    """A library's file name. It has a hash of the sources, so a build of other sources is never found."""
    digest = hashlib.sha256(" ".join(_FLAGS).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    return f"kernels-{variant}-{digest.hexdigest()[:16]}.so"


def _compiler_fingerprint(flags: list[str]) -> str:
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
