"""Compile the C kernels once for each compiler and processor, and load them."""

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

_SOURCES = Path(__file__).parent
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
_SIGNATURES = {
    "linear": "ppllppi",
    "tree_attention": "plpplpllllplpppi",
    "dense_attention": "pppllllppi",
    "pick_greedy": "plllppi",
    "draw": "pplpp",
    "slot_logits": "ppllppi",
    "draw_chain": "pppllplppi",
    "sample": "pllpppppppp",
}


class BuildError(Exception):
    """The kernels cannot be built here. The message says why."""


@cache
def load_library(architecture: str = "native") -> ctypes.CDLL:
    """`architecture` is a value for the compiler's `-march`."""
    if platform.machine() != "x86_64":
        raise BuildError(f"the C kernels need Linux or macOS on x86-64, and this is {platform.machine()}")
    command = [*shlex.split(os.environ.get("CC") or "cc"), f"-march={architecture}", *_FLAGS]
    # The predefined macros name the compiler and every instruction set, so a shared home folder is safe.
    digest = hashlib.sha256(_run([*command, "-dM", "-E", "-x", "c", os.devnull]) + " ".join(command).encode())
    for source in sorted(_SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())

    name = f"kernels-{digest.hexdigest()[:16]}.so"
    try:
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        library = _build(command, cache_home / "foretell" / name)
    except (OSError, RuntimeError) as reason:  # no home folder, or a read-only one, as containers have
        logger.warning("The C kernels cannot be cached, so each start compiles them: %s", reason)
        try:
            with tempfile.TemporaryDirectory() as folder:
                library = _build(command, Path(folder, name))
        except OSError as error:
            raise BuildError(f"the C kernels cannot be loaded: {error}") from error
    for name, signature in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype = [_TYPES[code] for code in signature], None
    return library


def _build(command: list[str], path: Path) -> ctypes.CDLL:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            built = Path(scratch, path.name)
            _run([*command, *map(str, sorted(_SOURCES.glob("*.c"))), "-o", str(built), "-lm"])
            built.replace(path)  # atomic, for replicas that start together
    return ctypes.CDLL(str(path))


def _run(command: list[str]) -> bytes:
    try:
        return subprocess.run(command, capture_output=True, check=True).stdout
    except OSError as error:
        raise BuildError(f"there is no C compiler ({command[0]}); install gcc or clang") from error
    except subprocess.CalledProcessError as error:
        lines = error.stderr.decode(errors="replace").splitlines() or ["no message"]
        reason = next((line for line in lines if "error" in line), lines[0])
        raise BuildError(f"the C kernels did not compile: {reason}") from error
