"""The configuration file: TOML, with a version. A key that is not known is an error."""

import contextlib
import os
import re
import tomllib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from foretell.api.defaults import RequestDefaults, table_keys
from foretell.api.errors import OptionError
from foretell.api.modalities import MODALITIES, VLA
from foretell.api.options import ModelOptions
from foretell.api.schema import check_keys
from foretell.services.config import (
    Access,
    Limits,
    ObservationKeys,
    Scaling,
    ServerOptions,
    select_applications,
)

VERSION = 1

_OBSERVATION_KEYS = ("cameras", *ObservationKeys.declared())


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
    check_keys(top, ("version", *ServerOptions.declared(), *MODALITIES, "limits", "access"))
    names, models, scaling, defaults = [name for name in top if name in MODALITIES], {}, {}, {}
    for name in names:
        keys = (*ModelOptions.declared(), *Scaling.declared(), *table_keys(name))
        if name == VLA.name:
            keys += ("observation", *(f"observation.{key}" for key in _OBSERVATION_KEYS))
        with _table(top, name, keys) as table:
            defaults[name] = RequestDefaults(name, table.get("defaults", {}), table.get("limits", {}))
            # What is not in the file's folder is a name, the hub's or the package's.
            models[name] = ModelOptions.from_values(table).map_paths(
                lambda path: str(folder / path) if os.path.lexists(folder / path) else path
            )
            scaling[name] = Scaling.from_values(table)
            MODALITIES[name].check(models[name])
            MODALITIES[name].check(scaling[name])
    name = f"{VLA.name}.observation"
    with _table({name: top.get(VLA.name, {}).get("observation", {})}, name, _OBSERVATION_KEYS) as table:
        observation = ObservationKeys(**table)
    with _table(top, "access", Access.declared()) as table:
        paths = Access(**table).paths()
        table |= {key: str(folder / os.path.expanduser(path)) for key, path in paths.items()}  # noqa: PTH111
        access = Access(**table)
    with _table(top, "limits", Limits.declared()) as table:
        sizes = {key: text for key, text in table.items() if key.endswith("_bytes") and isinstance(text, str)}
        limits = Limits(**table | {key: _size(text, key) for key, text in sizes.items()})
    return ServerOptions.from_values(
        top,
        applications=select_applications(names),
        model=models,
        scaling=scaling,
        defaults=defaults,
        observation=observation,
        limits=limits,
        access=access,
    )


def _size(text: str, key: str) -> int:
    # Pydantic ignores whatever follows its match, so it would read "2048,5 MiB" as 2048 bytes.
    # A point before three digits may separate thousands.
    if re.fullmatch(r"\s*(\d+|0?\.\d+|\d+\.(\d\d?|\d{4,}))\s*[A-Za-z]*\s*", text):
        with contextlib.suppress(ValidationError):
            return int(TypeAdapter(ByteSize).validate_python(text))
    raise OptionError(f'{key} should be bytes, or a size such as "500 MB" or "1.5 GiB", not {text!r}')


@contextlib.contextmanager
def _table(top: dict[str, Any], name: str, keys: Collection[str]) -> Iterator[dict[str, Any]]:
    """A table with some of these keys. An error in the block gets the table's name in front."""
    if not isinstance(table := top.get(name, {}), dict):
        raise OptionError(f"{name} must be a table, as in [{name}]")
    check_keys(table, keys, f"{name}.")
    try:
        yield table
    except OptionError as error:
        raise OptionError(f"{name}.{error}") from None
