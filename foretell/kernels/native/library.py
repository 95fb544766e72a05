"""Loading the C kernels: the fastest of a wheel's builds that runs here, or else one compiled on the spot."""

import ctypes
import logging
import os
import tempfile
from ctypes import c_int, c_long, c_void_p
from functools import cache
from pathlib import Path

from foretell.kernels.native import build
from foretell.kernels.native.build import BuildError

logger = logging.getLogger(__name__)

_TYPES = {"p": c_void_p, "l": c_long, "i": c_int}
# Each function's arguments: p is a pointer, l a long and i an int.
_SIGNATURES = {
    "linear": "ppllppi",
    "tree_attention": "plpplpllllplpppi",
    "dense_attention": "pppllllppi",
    "argmax": "plllppi",
    "sample_draft": "pplpp",
    "slot_logits": "ppllppi",
    "draw_chain": "pppllplppi",
    "sample_top_k": "pllpppppppp",
}


@cache
def load_library(architecture: str = "native") -> ctypes.CDLL:
    """`architecture` is a value for the compiler's `-march`. Any but `native` needs a compiler."""
    library = _load_prebuilt() if architecture == "native" else None
    if library is None:
        library = _load_compiled([f"-march={architecture}"])
    for name, signature in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype = [_TYPES[code] for code in signature], None
    return library


def _load_prebuilt() -> ctypes.CDLL | None:
    for variant in build.VARIANTS:
        try:
            library = ctypes.CDLL(str(build.SOURCES / build.library_name(variant)))
        except OSError:  # a checkout has none
            continue
        if library.supported():
            return library
    return None


def _load_compiled(flags: list[str]) -> ctypes.CDLL:
    # The name depends on the compiler and the processor, so machines can share a home folder.
    name = build.library_name(build.compiler_fingerprint(flags))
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
        build.compile_library(flags, path)
    return ctypes.CDLL(str(path))
