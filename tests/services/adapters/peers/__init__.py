"""Programs that run in the peers' environment, where Foretell is not installed."""

import json
import os
import subprocess
from pathlib import Path

import pytest

PYTHON = Path(__file__).resolve().parents[4] / ".tools" / "peers" / "bin" / "python"
_PRIVATE = {"no_proxy": "*", "ORT_DISABLE_TELEMETRY": "1", "OPENAI_AGENTS_DISABLE_TRACING": "1"}


def run(name, *arguments, **environment):
    if not PYTHON.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("`make install` makes the peers' environment")
    command = [PYTHON, "-I", Path(__file__).with_name(name), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, env=_PRIVATE | environment)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
