"""A download shows its size and progress wherever standard error leads."""

import itertools
import sys
from types import SimpleNamespace

import pytest

from foretell.models import download


def fetch(monkeypatch, steps=100):
    """As the hub's client reports 2.5 GB, at one step a second."""
    monkeypatch.setattr(download, "time", SimpleNamespace(monotonic=itertools.count(100).__next__))
    with download.download_progress("a/b") as tqdm:
        files, bar = tqdm(total=3), tqdm(total=0, unit="B", mininterval=0, miniters=1)
        bar.total = 2_500_000_000
        for _ in range(steps):
            bar.update(25_000_000)
        files.update(3)
        if steps < 100:
            raise OSError("the connection was reset")


def test_a_pipe_gets_a_line_for_each_tenth(monkeypatch, capsys):
    monkeypatch.setattr(download.logger, "propagate", False)
    fetch(monkeypatch)
    tenths = [f"Downloading a/b: {percent or 1}% of 2.5 GB" for percent in range(0, 100, 10)]
    assert capsys.readouterr().err.split("\n") == [*tenths, "Downloaded a/b (2.5 GB)", ""]


def test_a_program_that_logs_gets_records(monkeypatch, capsys, caplog):
    monkeypatch.setattr(download.logger, "propagate", False)
    monkeypatch.setattr(download.logger, "handlers", [caplog.handler])
    fetch(monkeypatch)
    assert len(caplog.messages) == 11 and not capsys.readouterr().err


def test_a_terminal_gets_one_line_which_ends_before_an_error(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with pytest.raises(OSError, match="reset"):
        fetch(monkeypatch, steps=42)
    shown = capsys.readouterr().err
    assert shown.count("\n") == 1 and shown.endswith("\rDownloading a/b: 42% of 2.5 GB\x1b[K\n")
