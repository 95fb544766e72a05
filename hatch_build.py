"""The wheel's build hook. It adds the compiled C kernels, where there is a compiler for x86-64.

Anywhere else the wheel is pure Python, so the client installs from source with no compiler.
"""

import re
import runpy
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags

NATIVE = "foretell/kernels/native"


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        if version == "editable":  # its sources change, so they are compiled when they are used
            return
        # Importing the module would import the package, whose dependencies are not installed yet.
        build = runpy.run_path(str(Path(self.root, NATIVE, "build.py")))

        def compile_variant(variant: str) -> Path | None:
            path = Path(self._scratch.name, build["library_name"](variant))
            try:
                build["compile_library"](build["VARIANTS"][variant], path)
            except build["BuildError"] as error:
                self.app.display_warning(f"The wheel has no {variant} kernels: {error}")
                return None
            return path

        with ThreadPoolExecutor() as pool:
            libraries = [path for path in pool.map(compile_variant, build["VARIANTS"]) if path]
        if libraries:
            build_data["force_include"].update({str(path): f"{NATIVE}/{path.name}" for path in libraries})
            # They are loaded with ctypes, so they fit every version of Python.
            build_data.update(pure_python=False, tag=f"py3-none-{platform_tag(libraries)}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


def platform_tag(libraries: list[Path]) -> str:
    """The libraries link to the C library alone, so with glibc their newest symbol decides where they run."""
    symbols = [found for path in libraries for found in re.findall(rb"GLIBC_2\.(\d+)", path.read_bytes())]
    return f"manylinux_2_{max(map(int, symbols))}_x86_64" if symbols else next(iter(platform_tags()))
