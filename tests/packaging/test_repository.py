"""What a fresh checkout promises: the demo, the lock file, and recordings that CI cannot skip."""

import inspect
import re
import runpy
import subprocess
import tomllib
from contextlib import nullcontext

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests import conftest
from tests.services.harness import ROOT, need_programs
from tests.speech import SENTENCES, spoken


def test_make_demo_installs_and_then_runs_the_demo():
    need_programs("make")
    command = ["make", "--dry-run", "--no-print-directory", "demo", "VENV=absent"]
    steps = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert re.search(r"-m venv .*pip install .*constraints.txt.*\[server.*examples/demo.py", steps, re.DOTALL)


def test_the_demo_captions_the_sample(server, monkeypatch, capfd):
    # Starting and stopping have their own tests, so the demo is lent the server that is up.
    monkeypatch.setattr("foretell.services.launcher.launch", lambda options: nullcontext(server))
    assert runpy.run_path(str(ROOT / "examples" / "demo.py"))["main"]() == 0
    captions, notices = capfd.readouterr()
    assert [spoken(line) for line in captions.splitlines()] == [spoken(text) for text in SENTENCES]
    assert "--realtime" in notices


def test_the_lock_pins_every_dependency_and_names_no_host_or_path():
    pins = {}
    for line in (ROOT / "constraints.txt").read_text().splitlines():
        pin = re.fullmatch(r"([\w.-]+)==([\w.]+)( ; [^/\\@#]+)?", line)
        assert pin, line
        pins.setdefault(canonicalize_name(pin[1]), []).append(pin[2])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for requirement in map(Requirement, group):
            if (name := canonicalize_name(requirement.name)) != project["name"]:
                assert all(version in requirement.specifier for version in pins[name])


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("1", pytest.fail)], ids=["local", "ci"])
def test_missing_recordings_skip_with_a_reason_but_never_in_ci(monkeypatch, ci, outcome):
    monkeypatch.delenv("FORETELL_DATA", raising=False)
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="FORETELL_DATA") as raised:
        inspect.unwrap(conftest.data)()
    assert raised.type is outcome.Exception
