"""Real servers, and the bundled sample, for the tests of the services, the CLI and the package."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from foretell import AudioFormat, ModelOptions
from foretell.media.source import open_audio
from foretell.services.config import APPLICATIONS, ServerOptions
from foretell.services.launcher import launch

ROOT = Path(__file__).resolve().parents[2]
SAMPLE = ROOT / "examples" / "sample.ogg"
SENTENCES = (
    "The morning train is ready to leave the station.",
    "It follows the river past green fields and quiet villages.",
    "By evening, the passengers can see the ocean.",
)
PCM = AudioFormat(encoding="s16le")
# fp32, in which equal input must give equal text however it is batched.
MODEL = ModelOptions(model="openai/whisper-tiny", precision="fp32")
FORETELL = (sys.executable, "-m", "foretell")

_SERVER = pytest.StashKey()


def shared_server(config):
    """One server for the whole run, whichever folder's tests ask first. It runs two applications."""
    if _SERVER not in config.stash:
        applications = {**APPLICATIONS, "echo": "tests.services.echo_app"}
        options = ServerOptions(applications=applications, grpc_port=0, http_port=0, model=MODEL)
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT)):
            config.stash[_SERVER] = stack.enter_context(launch(options))
    return config.stash[_SERVER]


@functools.cache
def sample_pcm():
    with open_audio(SAMPLE) as audio:
        samples = np.frombuffer(b"".join(audio.chunks), "<f4")
    return (samples.clip(-1, 1) * 32767).astype("<i2").tobytes()


def pcm(start=0.0, end=None):
    """The sample between two times, in the format `PCM`."""
    return sample_pcm()[2 * round(start * 16000) : end and 2 * round(end * 16000)]


def cut(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def spoken(*texts):
    """The words of `texts`, without case or punctuation."""
    return re.findall(r"[a-z]+", " ".join(texts).lower())


def foretell(*arguments, **options):
    """Run the command to its end."""
    options = {"capture_output": True, "encoding": "utf-8", "timeout": 180, **options}
    return subprocess.run([*FORETELL, *map(str, arguments)], **options)


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def need_programs(*names):
    for name in names:
        if not shutil.which(name):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this test needs the program {name}")
