"""The configuration file: TOML, with a version. A key that is not known is an error."""

import contextlib
import difflib
import os
import re
import tomllib
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import ByteSize, TypeAdapter, ValidationError

from foretell.api.errors import OptionError
from foretell.api.options import ModelOptions
from foretell.services.config import (
    ACCESS_FILES,
    APPLICATIONS,
    LOADED,
    Access,
    Limits,
    Scaling,
    ServerOptions,
    select_applications,
)

VERSION = 1

_SERVER = ("host", "grpc_port", "http_port", "front_doors", "log_calls")

T = TypeVar("T")


def read_text(path: Path) -> str:
    """A UTF-8 file, with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise OptionError(f"cannot read {path}: it is not UTF-8 text; save it as UTF-8") from None


def read_config(path: Path) -> ServerOptions:
    """Relative paths in it start at its own folder."""
    text = read_text(path)
    try:
        return _parse(tomllib.loads(text), path.absolute().parent)
    except tomllib.TOMLDecodeError as error:
        hint = 'text and sizes need straight quotes, as in upload_bytes = "1 GiB"'
        raise OptionError(f"{path}: {error}; each line is key = value, and {hint}") from None
    except OptionError as error:
        raise OptionError(f"{path}: {error}") from None


def _parse(top: dict[str, Any], folder: Path) -> ServerOptions:
    if type(version := top.get("version", VERSION)) is not int or version != VERSION:
        raise OptionError(f"this Foretell reads version {VERSION} of the file, not {version!r}")
    _check_keys(top, ("version", *_SERVER, *APPLICATIONS, "limits", "access"), "")
    names, models, scaling = [name for name in top if name in APPLICATIONS], {}, {}
    for name in names:
        table = _table(top, name, ModelOptions, Scaling)
        if "max_streams" in table and name != "asr":
            raise OptionError(f"{name}.max_streams applies only to asr")
        for key in LOADED:  # anything else is a name, of the hub's or of the package's
            if isinstance(value := table.get(key), str) and value and os.path.lexists(folder / value):
                table[key] = str(folder / value)
        models[name], scaling[name] = (
            _build(ModelOptions, table, f"{name}."),
            _build(Scaling, table, f"{name}."),
        )
    access = _table(top, "access", Access)
    for key in ACCESS_FILES:
        if isinstance(access.get(key), str):
            access[key] = str(folder / os.path.expanduser(access[key]))  # noqa: PTH111
    limits = _table(top, "limits", Limits)
    for key, value in limits.items():
        if key.endswith("_bytes") and isinstance(value, str):
            limits[key] = _size(value, f"limits.{key}")
    return ServerOptions(
        **_typed(ServerOptions, {key: top[key] for key in _SERVER if key in top}, ""),
        applications=select_applications(names),
        model=models,
        scaling=scaling,
        limits=_build(Limits, limits, "limits."),
        access=_build(Access, access, "access."),
    )


def _size(text: str, key: str) -> int:
    # Pydantic ignores whatever follows its match, so it would read "2048,5 MiB" as 2048 bytes.
    # A point before three digits may separate thousands.
    if re.fullmatch(r"\s*(\d+|0?\.\d+|\d+\.(\d\d?|\d{4,}))\s*[A-Za-z]*\s*", text):
        with contextlib.suppress(ValidationError):
            return int(TypeAdapter(ByteSize).validate_python(text))
    raise OptionError(f'{key} should be bytes, or a size such as "500 MB" or "1.5 GiB", not {text!r}')


def _table(top: dict[str, Any], name: str, *kinds: Any) -> dict[str, Any]:
    if not isinstance(table := top.get(name, {}), dict):
        raise OptionError(f"{name} must be a table, as in [{name}]")
    _check_keys(table, [field.name for kind in kinds for field in fields(kind)], f"{name}.")
    return table


def _check_keys(table: dict[str, Any], known: Collection[str], prefix: str) -> None:
    for key in table:
        if key not in known:
            close = difflib.get_close_matches(key.lower(), known, 1, 0.7)
            hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(known)}"
            raise OptionError(f"the key {prefix + key!r} is not known; {hint}")


def _typed(kind: Any, table: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Those values that are fields of `kind`."""
    values = {}
    for field in fields(kind):
        if field.name in table:
            value = tuple(value) if isinstance(value := table[field.name], list) else value
            try:
                values[field.name] = TypeAdapter(cast(Any, field.type)).validate_python(value, strict=True)
            except ValidationError as error:
                problem = error.errors()[0]["msg"].removeprefix("Input ").replace("tuple", "list")
                raise OptionError(f"{prefix}{field.name} {problem}, not {table[field.name]!r}") from None
    return values


def _build(kind: type[T], table: dict[str, Any], prefix: str) -> T:
    values = _typed(kind, table, prefix)
    try:
        return kind(**values)
    except OptionError as error:
        raise OptionError(f"{prefix}{error}") from None
