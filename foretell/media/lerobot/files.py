"""Reads a dataset's JSON and Parquet files. Any fault in one raises an `InputError`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from foretell.api.errors import InputError
from foretell.api.extras import require_extra


def read_parquet(path: Path, wanted: Callable[[str], bool]) -> Any:
    """The wanted columns of a Parquet file."""
    require_extra("sim", "reading a LeRobot dataset", "pyarrow")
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


def read_json(path: Path) -> list[Any]:
    """The value on each line of a `.jsonl` file, or the one value of another."""
    check_file(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"it cannot be read as UTF-8 text ({error})") from error
    lines = {f"line {number}": line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    values = []
    for where, part in (lines if path.suffix == ".jsonl" else {"it": text}).items():
        try:
            values.append(json.loads(part))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where} is not valid JSON ({error})") from error
    return values
