"""The programs of examples/, against the server with tiny models."""

import re
import subprocess
import sys
import wave

from tests.services.harness import ROOT, need_programs
from tests.speech import SENTENCES, spoken


def run(name, server, *arguments):
    program = ["sh" if name.endswith(".sh") else sys.executable, ROOT / "examples" / name]
    result = subprocess.run(
        [*program, server.grpc_address, *arguments], capture_output=True, text=True, timeout=240
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_captions(server):
    lines = run("captions.py", server).splitlines()
    assert [spoken(line)[1:] for line in lines] == [*map(spoken, SENTENCES)]


def test_camera(server):
    assert run("camera.py", server).startswith("0 s: ")


def test_robot(server):
    """The policy's weights are random, so this shows only that its actions reach the robot."""
    assert re.fullmatch(r"The drawer is (not )?open after [1-9]\d* steps\.\n", run("robot.py", server))


def test_speech(server, tmp_path):
    assert run("speech.py", server, tmp_path / "a.wav").startswith("complete: The door is open.")
    with wave.open(str(tmp_path / "a.wav")) as file:
        assert file.getnframes() > 0


def test_grpcurl(server):
    need_programs("grpcurl")
    assert " ".join(SENTENCES[:2]) in run("grpcurl.sh", server)
