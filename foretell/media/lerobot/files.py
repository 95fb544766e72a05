"""A dataset's JSON and Parquet files. The caller names the file in an error."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from foretell.api.errors import InputError
from foretell.api.extras import require_sim_extra

T = TypeVar("T")

Table = Any
"""PyArrow's, which has no types."""


def read_json(path: Path) -> Any:
    return _parse(_text(path), "it")


def read_json_lines(path: Path) -> list[Any]:
    lines = enumerate(_text(path).split("\n"), 1)
    return [_parse(line, f"line {number}") for number, line in lines if line.strip()]


def read_table(path: Path, wanted: Callable[[str], bool]) -> Table:
    """The wanted columns of a Parquet file."""
    require_sim_extra("reading a LeRobot dataset", "pyarrow")
    import pyarrow
    import pyarrow.parquet

    check_file(path)
    try:
        # Python opens the file, so PyArrow never sees a name that it could take for an address.
        with path.open("rb") as file:
            parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False)
            return parquet.read(list(filter(wanted, parquet.schema_arrow.names)), use_threads=False)
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise InputError(f"it cannot be read as Parquet, and may be truncated ({error})") from error


def check_file(path: Path) -> None:
    try:
        if not path.is_file():
            raise InputError("the file is missing")
    except OSError as error:
        raise InputError(f"it cannot be read: {error.strerror}") from error


def field(record: object, name: str, kind: type[T]) -> T:
    """No number in a dataset's metadata is negative."""
    if not isinstance(record, dict) or name not in record:
        raise InputError(f"the field {name!r} is missing")
    value = record[name]
    if kind is float and type(value) is int and abs(value) < 2**63:
        value = float(value)
    if type(value) is not kind or (isinstance(value, int | float) and not 0 <= value < 2**63):
        kinds = {int: "a whole number from 0", float: "a number from 0", str: "text", dict: "an object"}
        raise InputError(f"the field {name!r} must be {kinds.get(kind, 'a list')}, not {value!r:.80}")
    return value


def _text(path: Path) -> str:
    check_file(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"it cannot be read as UTF-8 text ({error})") from error


def _parse(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what} is not valid JSON ({error})") from error
