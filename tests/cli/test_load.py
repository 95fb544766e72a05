"""`foretell load`: its report from made-up levels, and one short run against the real server."""

import json

import pytest

from foretell.cli.commands import load
from foretell.client.load.results import Level, Percentiles
from tests.speech import SAMPLE

COMMAND = ("load", SAMPLE, "--server", "127.0.0.1:1")


@pytest.fixture
def made_up(monkeypatch):
    """A server that carries 6 streams, and a generator that falls behind at 100."""

    def measure(address, clips, streams, seconds, options):
        final, lag = Percentiles.of([streams / 4]), Percentiles.of([float(streams >= 100)])
        return Level(streams=streams, final=final, gap=Percentiles.of([0.5]), lag=lag)

    monkeypatch.setattr(load, "measure", measure)


def test_a_search_reports_each_level_and_streams_per_core(invoke, made_up):
    result = invoke(*COMMAND, "--cores", 2)
    assert result.returncode == 0
    assert "8 streams: missed the targets: finals were late" in result.stdout
    assert "6 streams (3 per core or GPU)" in result.stdout.splitlines()[-1]

    report = json.loads(invoke(*COMMAND, "--cores", 2, "--final-seconds", 0.8, "--format", "json").stdout)
    assert (report["streams"], report["streams_per_core"], report["valid"]) == (3, 1.5, True)
    assert [level["streams"] for level in report["levels"]] == [1, 2, 4, 3]


@pytest.mark.parametrize(
    ("flags", "status", "conclusion"),
    [
        (["--streams", 5], 0, "at least 5 streams"),
        (["--streams", 7], 1, "does not carry 7 streams"),
        (["--partial-seconds", 0.4], 1, "does not carry 1 stream "),
        (["--streams", 100], 1, "not valid"),
    ],
)
def test_the_exit_status_follows_the_conclusion(invoke, made_up, flags, status, conclusion):
    result = invoke(*COMMAND, *flags)
    assert (result.returncode, conclusion in result.stdout.splitlines()[-1]) == (status, True)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["load", SAMPLE], 2, "--server"),
        (["load", SAMPLE, "--server", "nowhere"], 2, "HOST:PORT"),
        ([*COMMAND, "--streams", 0], 2, "streams"),
        ([*COMMAND, "--seconds", "nan"], 2, "seconds"),
        ([*COMMAND, "--cores", 0], 2, "--cores"),
        ([*COMMAND, "--final-seconds", 0], 2, "--final-seconds"),
        ([*COMMAND, __file__], 1, __file__),
    ],
)
def test_bad_options_and_files_are_named(invoke, arguments, status, cause):
    result = invoke(*arguments)
    assert (result.returncode, result.stdout, cause in result.stderr) == (status, "", True)


def test_a_real_server_ends_each_utterance_by_itself(invoke, server):
    flags = ("--streams", 2, "--seconds", 3, "--language", "en", "--format", "json")
    (level,) = json.loads(invoke("load", SAMPLE, "--server", server.grpc_address, *flags).stdout)["levels"]
    assert (level["final"]["count"], level["refused"], level["errors"]) == (2, 0, [])
    assert level["gap"]["count"] >= 2
