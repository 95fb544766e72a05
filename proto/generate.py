"""Generate the Python stubs in foretell/api/v1. Run it as `make proto`; `--check` only compares."""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from uv import find_uv_bin

PROTO = Path(__file__).resolve().parent
STUBS = PROTO.parent / "foretell" / "api" / "v1"

# Stubs refuse a grpcio or protobuf older than their compiler's, so this version sets the client's floors in
# pyproject.toml. It cannot be installed beside the newest protobuf, so uv runs it in an environment of its
# own, on a Python for which it has wheels.
COMPILER = ["--python=>=3.11,<3.14", "--from=grpcio-tools==1.71.0", "python", "-m", "grpc_tools.protoc"]

# protoc names Python modules after the proto package. Names on the wire must not move with them.
PYTHON_NAME = re.compile(r"\bforetell\.v1(?= import |\.\w+_pb2)")


def generate() -> dict[str, str]:
    """Return the text of each stub by its file name."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [f"--{kind}_out={folder}" for kind in ("python", "mypy", "grpc_python", "mypy_grpc")]
        sources = sorted(str(path) for path in PROTO.rglob("*.proto"))
        plugins = sysconfig.get_path("scripts") + os.pathsep + os.environ.get("PATH", "")
        subprocess.run(
            [find_uv_bin(), "tool", "run", "--quiet", *COMPILER, f"-I{PROTO}", *outputs, *sources],
            env={**os.environ, "PATH": plugins},
            check=True,
        )
        files = {path.name: path.read_text() for path in Path(folder).rglob("*_pb2*")}
    return {
        name: PYTHON_NAME.sub("foretell.api.v1", text)
        for name, text in files.items()
        if "_grpc" not in name or "Stub" in text
    }


def main() -> None:
    stubs = generate()
    existing = {path.name: path.read_text() for path in STUBS.glob("*_pb2*")}
    if "--check" in sys.argv:
        sys.exit(None if stubs == existing else "the stubs are out of date: run `make proto`")
    for name in existing.keys() - stubs.keys():
        (STUBS / name).unlink()
    for name, text in stubs.items():
        (STUBS / name).write_text(text)


if __name__ == "__main__":
    main()
