import logging
import subprocess
import sys

import pytest

from foretell.cli.app import run
from tests.services.harness import shared_server


@pytest.fixture
def server(pytestconfig):
    return shared_server(pytestconfig)


@pytest.fixture
def invoke(monkeypatch, capsys):
    """Run the command in this process, for tests that need no signal, pipe or terminal."""
    loggers = [logging.getLogger(name) for name in ("foretell", "foretell.services")]
    levels = [logger.level for logger in loggers]
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(loggers[0], name, getattr(loggers[0], name))

    def invoke(*arguments):
        monkeypatch.setattr(sys, "argv", ["foretell", *map(str, arguments)])
        with pytest.raises(SystemExit) as raised:
            run()
        return subprocess.CompletedProcess(arguments, raised.value.code, *capsys.readouterr())

    yield invoke
    for logger, level in zip(loggers, levels, strict=True):
        logger.setLevel(level)
