"""`foretell serve --check`. The server itself is tested in tests/services."""

import subprocess
import sys

import pytest

from tests.services.harness import ROOT

NOTHING_STARTS = """
import sys
from foretell.cli.app import run
try:
    run()
finally:
    assert not {"ray", "torch"} & sys.modules.keys()
"""


def test_a_check_needs_neither_ray_nor_a_model():
    arguments = ["serve", "--check", "--config", ROOT / "deploy" / "foretell.toml"]
    result = subprocess.run(
        [sys.executable, "-c", NOTHING_STARTS, *arguments], capture_output=True, text=True
    )
    assert result.returncode == 0 and "valid for asr" in result.stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[vlm.defaults]\ntiles = 99", "vlm.defaults.tiles must be between 1 and 64"),
        ("[vla]\nmodel = 'arm.safetensors'", "there is no file or folder arm.safetensors"),
        ("[tts]\nvoices = ['reports', './mine']", "there is no file or folder ./mine"),
        ("[access]\napi_keys_file = 'keys.txt'", "cannot read"),
        ("host = '0.0.0.0'", "not a loopback address"),
    ],
)
def test_a_check_names_the_fault(invoke, tmp_path, text, cause):
    (tmp_path / "a.toml").write_text(text)
    result = invoke("serve", "--check", "--config", tmp_path / "a.toml")
    assert result.returncode == 2 and cause in result.stderr
