"""Real servers for the tests of the services, the CLI and the package."""

import contextlib
import dataclasses
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import pytest

from foretell import ModelOptions
from foretell.services.config import APPLICATIONS, Limits, Scaling, ServerOptions
from foretell.services.launcher import launch
from tests.tiny_policy import write_tiny_policy
from tests.tiny_speech import write_tiny_voice
from tests.tiny_vlm import write_tiny_vlm

ROOT = Path(__file__).resolve().parents[2]
# fp32, in which equal input must give equal text however it is batched. One thread, since a team of
# them stalls whenever a test takes a core.
MODEL = ModelOptions(model="openai/whisper-tiny", precision="fp32", device="cpu", threads=1)
PATIENT = Limits(delay_seconds=600)  # so that a slow machine refuses none of the tests' live streams
FORETELL = (sys.executable, "-m", "foretell")

_SERVER, _VISION, _POLICY, _VOICE = (pytest.StashKey() for _ in range(4))


def vision_model(config):
    """The options of the shared server's `vlm`, which has tiny random weights."""
    return _tiny_model(config, _VISION, write_tiny_vlm)


def policy_model(config):
    """The same for its `vla`."""
    return _tiny_model(config, _POLICY, lambda folder: write_tiny_policy(Path(folder, "tiny.safetensors")))


def voice_model(config):
    """The same for its `tts`, with a drafter."""
    return _tiny_model(config, _VOICE, write_tiny_voice)


def _tiny_model(config, key, write):
    if key not in config.stash:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        model = write(folder.name)
        config.stash[key] = model if key is _VOICE else dataclasses.replace(MODEL, model=model)
    return config.stash[key]


def shared_server(config):
    """One server for the whole run, whichever folder's tests ask first. It runs every application."""
    if _SERVER not in config.stash:
        applications = {**APPLICATIONS, "echo": "tests.services.echo_app"}
        models = {
            "asr": MODEL,
            "vlm": vision_model(config),
            "vla": policy_model(config),
            "tts": voice_model(config),
        }
        scaling = {"echo": Scaling(max_calls=8)}
        options = ServerOptions(
            applications=applications, grpc_port=0, http_port=0, model=models, scaling=scaling, limits=PATIENT
        )
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT)):
            config.stash[_SERVER] = stack.enter_context(launch(options))
    return config.stash[_SERVER]


def foretell(*arguments, **options):
    """Run the command to its end."""
    options = {"capture_output": True, "encoding": "utf-8", "timeout": 180, **options}
    return subprocess.run([*FORETELL, *map(str, arguments)], **options)


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def write_certificate(folder):
    """A certificate for 127.0.0.1 that is its own authority, and its key."""
    need_programs("openssl")
    certificate, key = folder / "certificate.pem", folder / "key"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command += ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1", "-days", "2"]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    return certificate, key


def open_and_abandon(open_stream, count):
    """Open so many streams that send only their config, and abandon them all."""
    finished = threading.Event()
    with contextlib.ExitStack() as stack:
        stack.callback(finished.set)
        for _ in range(count):
            stack.enter_context(open_stream(iter(finished.wait, True)))


def need_programs(*names):
    for name in names:
        if not shutil.which(name):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this test needs the program {name}")
