from types import SimpleNamespace

import pytest

from foretell.services.notices import describe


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
