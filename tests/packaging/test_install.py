"""Installs of this working tree, run from outside it.

Each new environment borrows its dependencies from the current one by links, and only those that its
install declares. That spares a download of torch and still finds a dependency that is not declared.
"""

import functools
import os
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.answers import encoded, noise
from tests.services.harness import MODEL, ROOT, need_programs
from tests.speech import SAMPLE, SENTENCES, spoken

pytestmark = pytest.mark.skipif(os.name != "posix", reason="these tests link packages into environments")


def run(*command, cwd=None, check=True):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300)
    assert not (check and result.returncode), result.stderr
    return result


@functools.cache
def top_level(name):
    """A distribution's entries in site-packages. Its `files` would visit each of torch's thousands."""
    record = metadata.distribution(name).read_text("RECORD")
    return {line.split(",")[0].split("/")[0].strip('"') for line in record.splitlines()} - {
        "..",
        "__pycache__",
    }


def link(packages, requirements, extras, seen):
    for requirement in map(Requirement, requirements or ()):
        key = (requirement.name, frozenset(requirement.extras))
        wanted = not requirement.marker or any(
            requirement.marker.evaluate({"extra": e}) for e in ("", *extras)
        )
        if wanted and key not in seen:
            seen.add(key)
            found = metadata.distribution(requirement.name)
            assert requirement.specifier.contains(found.version, prereleases=True)
            for top in top_level(requirement.name):
                if not (packages / top).exists():
                    (packages / top).symlink_to(found.locate_file(top))
            link(packages, found.requires, requirement.extras, seen)


def install(folder, source, *extras, build_requires=()):
    """Make an environment in `folder` and return its `bin`."""
    venv.create(folder / "env", symlinks=True)
    (packages,) = (folder / "env").glob("lib/python*/site-packages")
    python = folder / "env" / "bin" / "python"
    link(packages, build_requires, (), set())
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check")
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        *offline,
        "--no-cache-dir",
        "--no-compile",
        source,
    )
    (own,) = metadata.distributions(name="foretell", path=[str(packages)])
    link(packages, own.requires, extras, set())
    return python.parent


def assert_transcribes(programs, folder):
    location = run(programs / "python", "-c", "import foretell; print(foretell.__file__)", cwd=folder).stdout
    assert Path(location.strip()).is_relative_to(folder)
    result = run(
        programs / "foretell", "transcribe", shutil.copy(SAMPLE, folder), "--model", MODEL.model, cwd=folder
    )
    assert spoken(result.stdout) == spoken(*SENTENCES)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of the source archive, which is checked with it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_the_kernels_sources_the_weights_the_types_and_the_licence(wheel):
    sources = {
        path.relative_to(ROOT).as_posix() for path in (ROOT / "foretell/kernels/native").glob("*.[ch]")
    }
    names = set(zipfile.ZipFile(wheel).namelist())
    assert sources
    weights = {path.relative_to(ROOT).as_posix() for path in (ROOT / "foretell").rglob("*.safetensors")}
    assert any(name.endswith("/licenses/LICENSE") for name in names)
    assert {*sources, *weights, "foretell/py.typed", "foretell/api/v1/speech_pb2.pyi"} <= names


def test_the_wheel_transcribes(wheel, tmp_path):
    programs = install(tmp_path, wheel, "server")
    assert_transcribes(programs, tmp_path)
    run(
        programs / "python",
        "-c",
        "import foretell.services.apps.asr, foretell.services.edge.application, foretell.services.apps.vlm;"
        " foretell.Describer",
        cwd=tmp_path,
    )


def test_an_install_from_a_git_url_transcribes(tmp_path):
    need_programs("git")
    # A repository of the working tree as it is now, so that work not yet committed is what is tested.
    repository = tmp_path / "repository"
    run("git", "init", "--quiet", "--bare", repository)
    git = (
        "git",
        "--git-dir",
        repository,
        "--work-tree",
        ROOT,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@test",
    )
    run(
        *git,
        "add",
        "foretell",
        "pyproject.toml",
        "hatch_build.py",
        "LICENSE",
        *(path.name for path in ROOT.glob("README*")),
        cwd=ROOT,
    )
    run(*git, "-c", "commit.gpgsign=false", "commit", "--quiet", "--message", "Snapshot", cwd=ROOT)
    requires = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    assert_transcribes(
        install(tmp_path, f"git+{repository.as_uri()}", "server", build_requires=requires), tmp_path
    )


def test_the_base_install_is_a_client_without_torch_or_ray(wheel, server, tmp_path):
    programs = install(tmp_path, wheel)
    absent = "from importlib.util import find_spec; assert not find_spec('torch') and not find_spec('ray')"
    run(programs / "python", "-c", absent, cwd=tmp_path)

    command = (programs / "foretell", "transcribe", SAMPLE)
    subtitles = run(*command, "--server", server.grpc_address, "--format", "srt", cwd=tmp_path).stdout
    assert subtitles.startswith("1\n00:00:00,")
    assert spoken(subtitles) == spoken(*SENTENCES)

    (tmp_path / "a.png").write_bytes(encoded(noise(8, 8)))
    describe = (programs / "foretell", "describe", "a.png", "--max-tokens", "4")
    assert run(*describe, "--server", server.grpc_address, cwd=tmp_path).stdout.strip()

    train = (programs / "foretell", "train", "hybrid", "--data", tmp_path, "--output", "out")
    for needs_extra in (command, describe, (programs / "foretell", "serve"), train):
        result = run(*needs_extra, cwd=tmp_path, check=False)
        (line,) = result.stderr.splitlines()
        assert (result.returncode, "foretell[server]" in line) == (1, True)
    result = run(programs / "python", "-c", "from foretell import Transcriber", cwd=tmp_path, check=False)
    assert "foretell[server]" in result.stderr.splitlines()[-1]
    run(
        programs / "python",
        "-c",
        "import foretell.cli.commands.load; from foretell import AsyncClient, Client",
        cwd=tmp_path,
    )
