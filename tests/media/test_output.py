"""Replacing a file that exists."""

import os

import pytest

from foretell import OptionError
from foretell.media.output import OutputFile, write_atomically

pytestmark = pytest.mark.skipif(os.name != "posix", reason="these tests need POSIX links and modes")


def test_a_link_and_the_permissions_survive(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_text("old")
    real.chmod(0o640)
    link.symlink_to(real)
    write_atomically(link, b"new")
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (True, "new", 0o640)
    assert sorted(tmp_path.iterdir()) == [link, real]


def test_a_failed_write_leaves_only_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "weights").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OptionError, match="weights: No space left"):
        write_atomically(path, b"new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_the_partial_file_of_an_earlier_run_is_kept(tmp_path):
    for name in ("a.wav", "a.partial.wav"):
        (tmp_path / name).write_text("old")
    assert OutputFile(tmp_path / "a.wav", [".wav"]).begin().endswith("a.partial-2.wav")
    assert (tmp_path / "a.partial.wav").read_text() == "old"
