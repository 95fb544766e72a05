"""What the run needs to have installed, and stand-ins for the project's other dependencies.

A machine with a GPU is often borrowed, with torch and no network. The libraries for codecs, word lists and
serving never touch the device, so the run does without them. It does so everywhere, and so CI shows it.
"""

import builtins
import sys
from typing import Any
from unittest.mock import MagicMock

WHEELS = {
    **{name: name for name in ("torch", "triton", "numpy", "safetensors", "tokenizers", "huggingface_hub")},
    **{"PIL": "pillow", "cachetools": "cachetools", "pytest": "pytest", "hypothesis": "hypothesis"},
}
"""By the name that is imported."""

_OURS = {"foretell", "benchmarks", "tests"}


def use_stand_ins() -> None:
    """From now on, when the project's own code imports any other package, it gets an inert object."""
    allowed, real_import = {*WHEELS, "_pytest", *_OURS, *sys.stdlib_module_names}, builtins.__import__

    def import_module(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        importer = (globals or {}).get("__name__") or ""
        if not level and importer.partition(".")[0] in _OURS and name.partition(".")[0] not in allowed:
            return MagicMock(name=name, __version__="0")
        return real_import(name, globals, locals, fromlist, level)

    builtins.__import__ = import_module
