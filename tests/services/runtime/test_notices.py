import logging
from types import SimpleNamespace

import pytest

from foretell.services.runtime import notices
from foretell.services.runtime.notices import describe


@pytest.mark.parametrize(
    ("drafter", "helpers", "ending"),
    [
        ("", (), ""),
        ("hybrid", (), "; drafter: hybrid"),
        ("", ("label context", "language model a/b"), "; with label context and language model a/b"),
    ],
)
def test_the_start_up_line_names_only_what_is_loaded(drafter, helpers, ending):
    fields = {"model": "m", "precision": "int8", "device": "cpu", "backend": "native", "threads": 2}
    info = SimpleNamespace(**fields, drafter=drafter, helpers=helpers)
    assert describe(info) == "m, int8 on cpu, native back end, 2 threads" + ending


def test_the_file_is_capped_and_a_full_disk_loses_only_records(tmp_path, monkeypatch):
    def write(count):
        for number in range(count):
            handler.emit(logging.makeLogRecord({"name": "a", "levelno": 20, "msg": f"{number:0100}"}))

    monkeypatch.setattr(notices, "MAX_BYTES", 16_000)
    handler, follower = notices._Handler(), notices.Follower(path := tmp_path / "notices")
    handler.setFormatter(notices._Formatter())
    monkeypatch.setenv(notices.PATH_VARIABLE, "/dev/full")
    write(1)
    monkeypatch.setenv(notices.PATH_VARIABLE, str(path))
    path.write_text('{"cut sh')
    write(1000)
    assert path.stat().st_size < 16_300
    assert (int(follower.read()[0].message), follower.read(), path.exists()) == (0, [], False)
    write(2)
    assert len(follower.read()) == 2
