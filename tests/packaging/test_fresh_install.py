"""Installs as users make them: from the package index, with no lock, outside the checkout.

These tests download several gigabytes, so only `make test-install` runs them. Every installed program runs
with nothing but its own environment and bash on PATH, and so with no compiler.
"""

import json
import os
import re
import shutil
import subprocess
import tempfile
import tomllib
import zipfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import av
import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from PIL import Image, ImageDraw
from uv import find_uv_bin

from foretell.kernels.native import build
from tests.services.harness import ROOT
from tests.speech import SAMPLE, SENTENCES, spoken

pytestmark = pytest.mark.fresh_install

CLIENT_REQUIREMENTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
UV = find_uv_bin()
# The newest releases of PyAV and NumPy drop old Pythons, and the oldest have no wheels for new ones.
# uv looks for each on PATH, and otherwise downloads it.
OLDEST_PYTHON, NEWEST_PYTHON = "3.11", "3.14"


@dataclass(frozen=True)
class Environment:
    """A virtual environment. Its folder is also the working directory of its programs."""

    folder: Path

    @classmethod
    def create(cls, folder, python):
        subprocess.run([UV, "venv", "--quiet", "--python", python, folder], check=True)
        (folder / "bin" / "bash").symlink_to(shutil.which("bash"))  # Ray starts its workers with it
        return cls(folder)

    @property
    def process_options(self):
        dropped = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "CC", "FORETELL_KERNELS")
        variables = {name: value for name, value in os.environ.items() if name not in dropped}
        variables.update(PATH=str(self.folder / "bin"), VIRTUAL_ENV=str(self.folder), CUDA_VISIBLE_DEVICES="")
        return {"cwd": self.folder, "env": variables, "encoding": "utf-8"}

    def run(self, *command):
        result = subprocess.run(command, capture_output=True, **self.process_options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    def foretell(self, *arguments):
        """Run a command, and return its output. A dependency's deprecation warning is a failure."""
        result = self.run("foretell", *arguments)
        assert not re.search(r"\wWarning:|Traceback", result.stderr), result.stderr
        backend = "ONNX Runtime" if arguments[0] == "speak" else "native (AVX"
        assert "--server" in arguments or backend in result.stderr, result.stderr
        return result.stdout

    def version(self, name):
        packages = [str(path) for path in self.folder.glob("lib/python*/site-packages")]
        (found,) = metadata.distributions(name=name, path=packages)
        return Version(found.version)


@pytest.fixture(scope="module")
def scratch():
    with tempfile.TemporaryDirectory() as folder:  # pytest would keep its own for three runs
        yield Path(folder)


@pytest.fixture(scope="module")
def dist(scratch):
    """The source archive, and the wheel that is built from it."""
    subprocess.run([UV, "build", "--quiet", "--out-dir", scratch / "dist", ROOT], check=True)
    return scratch / "dist"


@pytest.fixture(scope="module")
def wheel(dist):
    (path,) = dist.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def newest(scratch, wheel):
    """The README's install."""
    environment = Environment.create(scratch / "newest", NEWEST_PYTHON)
    environment.run(UV, "pip", "install", f"{wheel}[server,sim]")
    print(environment.run(UV, "pip", "freeze").stdout)  # shown if the first test fails
    return environment


@pytest.fixture(scope="module")
def lowest(scratch, dist):
    """The client alone, built from source, with the lowest version of each of its requirements."""
    environment = Environment.create(scratch / "lowest", OLDEST_PYTHON)
    environment.run(UV, "pip", "install", "--resolution", "lowest-direct", *CLIENT_REQUIREMENTS)
    environment.run(UV, "pip", "install", *dist.glob("*.tar.gz"))
    return environment


@pytest.fixture(scope="module")
def address(newest):
    """The gRPC address of a server that runs in the newest install, with the default models."""
    command = ["foretell", "serve", "asr", "vlm", "vla", "tts", "--threads", "1"]
    command += ["--grpc-port", "0", "--http-port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, **newest.process_options) as server:
        try:
            for line in server.stderr:
                print(line, end="")
                if ready := re.match(r"Ready: gRPC on (\S+),", line):
                    break
            else:
                pytest.fail("the server did not start")
            yield ready[1]
        finally:
            server.terminate()
            server.communicate()
    assert server.returncode == 0


@pytest.fixture(params=["newest-in-process", "lowest-with-a-server"])
def foretell(request):
    if request.param == "newest-in-process":
        return request.getfixturevalue("newest").foretell
    client, address = request.getfixturevalue("lowest"), request.getfixturevalue("address")
    return lambda *arguments: client.foretell(*arguments, "--server", address)


def test_transcribe(foretell):
    subtitles = foretell("transcribe", SAMPLE, "--format", "srt")
    assert subtitles.startswith("1\n00:00:00,")
    assert spoken(subtitles) == spoken(*SENTENCES)
    assert spoken(foretell("transcribe", SAMPLE, "--live")) == spoken(*SENTENCES)


def test_describe(foretell, tmp_path):
    sign = Image.new("RGB", (512, 256), "white")
    ImageDraw.Draw(sign).text((256, 128), "HARBOUR", "black", anchor="mm", font_size=80)
    sign.save(tmp_path / "sign.png")
    question = ("--prompt", "What word is written here?", "--max-tokens", "24")
    assert "harbour" in spoken(foretell("describe", tmp_path / "sign.png", *question))


def test_speak(foretell, tmp_path):
    foretell("speak", "The battery is at 47%.", "-o", tmp_path / "report.wav")
    assert re.search(
        r"battery.*(47|forty.seven)", foretell("transcribe", tmp_path / "report.wav"), re.IGNORECASE
    )


def test_rollout(newest, tmp_path):
    video = tmp_path / "rollout.mp4"
    episode = json.loads(newest.foretell("rollout", "--episodes", "1", "--video", video, "--format", "json"))
    assert episode["success"]
    with av.open(video) as container:
        assert container.streams.video[0].frames > 1


def test_the_newest_torch_runs_the_kernels_that_other_processors_use(newest):
    program = """if True:
        import torch
        from foretell.kernels.torch import linear

        x = torch.linspace(-1, 1, 128).view(2, 64)
        for engine in (linear.int8_engine(), "weight-only"):
            linear.int8_engine = lambda: engine
            torch.testing.assert_close(linear.int8_matmul(torch.eye(64), None)(x), x, atol=0.05, rtol=0)
    """
    newest.run("python", "-c", program)


def test_the_wheel_has_every_build_of_the_kernels(wheel):
    names = {Path(name).name for name in zipfile.ZipFile(wheel).namelist()}
    assert set(map(build.library_name, build.VARIANTS)) <= names


def test_each_floor_of_the_client_is_the_version_that_is_tested(lowest):
    for requirement in map(Requirement, CLIENT_REQUIREMENTS):
        (floor,) = (Version(clause.version) for clause in requirement.specifier)
        assert lowest.version(requirement.name).release[: len(floor.release)] == floor.release
    assert not list(lowest.folder.rglob("kernels-*.so")), "the build found a compiler"


@pytest.mark.parametrize("versions", ["lowest", "newest"])
def test_media_and_messages_pass_their_own_tests(versions, request):
    environment = request.getfixturevalue(versions)
    environment.run(UV, "pip", "install", "pytest", "hypothesis", "pillow-heif")
    tests = ("tests/api", "tests/media", "--ignore=tests/media/test_lerobot.py")  # which needs the extra sim
    subprocess.run(
        [environment.folder / "bin" / "python", "-m", "pytest", "-q", *tests], cwd=ROOT, check=True
    )


@pytest.mark.parametrize("package", ["pipecat-ai", "lerobot[dataset]", "openpi-client"])
def test_the_client_does_not_hold_back(package, wheel):
    def resolve(*requirements):
        command = [UV, "pip", "compile", "-", "--quiet", "--python-version", "3.12"]  # for lerobot
        pins = subprocess.check_output(command, input="\n".join(requirements), text=True, cwd=wheel.parent)
        return re.search(rf"^{Requirement(package).name}==(\S+)", pins, re.MULTILINE)[1]

    assert resolve(package, str(wheel)) == resolve(package)
