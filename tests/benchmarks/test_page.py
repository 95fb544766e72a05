import subprocess

import pytest

from benchmarks.__main__ import refresh


def block(program, output):
    return f"```console\n$ python -c '{program}'\n{output}```\n"


def test_each_command_gets_its_new_output_and_the_prose_stays(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Before\n" + block("print(1); print(2)", "") + "Between\n" + block("print(3)", "old\n"))
    refresh(page)
    first, second = block("print(1); print(2)", "1\n2\n"), block("print(3)", "3\n")
    assert page.read_text() == f"Before\n{first}Between\n{second}"


def test_a_command_that_fails_keeps_its_output_and_earlier_ones_are_saved(tmp_path):
    page, failing = tmp_path / "page.md", block("exit(1)", "old\n")
    page.write_text(block("print(1)", "old\n") + failing)
    with pytest.raises(subprocess.CalledProcessError):
        refresh(page)
    assert page.read_text() == block("print(1)", "1\n") + failing
