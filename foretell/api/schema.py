"""Declares options. Each is one dataclass field, with its type, default, range and help:

    beam: int | None = option(None, "Hypotheses that the search keeps.", ge=1, le=64)

Its validation is here. Its flag (`cli.command`), its configuration key (`services.config_file`), its wire
conversion (`api.wire`) and its row in the docs (`docs/generate.py`) are derived from the same field.

Pydantic is not used for the validation: it would slow `import foretell` several times over, and it either
refuses NumPy's integers (strict mode) or accepts "0.5" for a number (lax mode).
"""

import dataclasses
import difflib
import functools
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Real
from typing import Any, Literal, Self, get_args, get_origin

from foretell.api.errors import OptionError, check_text

REQUIRED: Any = dataclasses.MISSING
"""The default of an option that must be given."""


@dataclasses.dataclass(frozen=True)
class Option:
    """One option's declaration. For a tuple, the limits apply to each item."""

    default: Any
    help: str
    unset: str = ""
    """The default in words, for the help, where its value would not say enough."""
    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    """A number's bounds. Without `le` it must be finite."""
    pattern: tuple[str, str] | None = None
    """A regular expression that a string must match, and the same in words."""
    max_length: int | None = None
    max_items: int | None = None
    is_path: bool = False
    """It may name a file, and so may hold bytes that are not Unicode. `Options.paths` lists these."""
    is_limit: bool = False
    """A bound for each dimension. A server may set one, which a request can then only tighten."""
    modalities: tuple[str, ...] = ()
    """Those to which it applies. Empty is all of them."""
    flag: str | None = ""
    """Its spelling, if not `--` and its name: "-o --output", or "FILE" if positional. None is no flag."""
    metavar: str | None = None
    commas: bool = False
    """On the command line, a tuple is one comma-separated value instead of a repeated flag."""
    name: str = ""
    type: Any = None
    """Its field's annotation, without `| None` and `tuple[...]`. `declared` fills in this and the next."""
    is_tuple: bool = False

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.type) if get_origin(self.type) is Literal else ()

    @property
    def bounds(self) -> str:
        """A number's range in words."""
        if self.ge is not None and self.le is not None:
            return f"between {self.ge} and {self.le}"
        limits = {"at least": self.ge, "above": self.gt, "at most": self.le}
        return " and ".join(f"{words} {limit}" for words, limit in limits.items() if limit is not None)

    @property
    def default_text(self) -> str:
        """The default, as the help states it. Empty if there is nothing to say."""
        if self.unset or self.default is False or self.default in (None, (), REQUIRED):
            return self.unset
        return "on" if self.default is True else str(self.default)

    def applies_to(self, modality: str) -> bool:
        return not self.modalities or modality in self.modalities

    def validate(self, value: Any, name: str) -> Any:
        """Return the value as the declared type, or raise an `OptionError` that calls the option `name`."""
        if value is self.default:
            return value
        if not self.is_tuple:
            return self._validate_item(value, name)
        if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
            raise OptionError(f"{name} must be a tuple or list, not {value!r:.80}")
        items = tuple(value)
        if self.max_items is not None and len(items) > self.max_items:
            raise OptionError(f"{name} may have at most {self.max_items} items, not {len(items)}")
        return tuple(self._validate_item(item, name) for item in items)

    def _validate_item(self, value: Any, name: str) -> Any:
        def require(condition: object, expected: str) -> None:
            if not condition:
                raise OptionError(f"{name} must be {expected}, not {value!r:.80}")

        if self.choices:
            require(isinstance(value, str) and value in self.choices, f"one of {', '.join(self.choices)}")
        elif self.type is bool:
            require(value in (True, False), "true or false")
        elif self.type in (int, float):
            require(isinstance(value, Real) and not isinstance(value, bool), "a number")
            above = (self.ge is None or value >= self.ge) and (self.gt is None or value > self.gt)
            require(above and (self.le is None or value <= self.le), self.bounds)
            require(self.le is not None or abs(value) < math.inf, "finite")
            require(self.type is float or value == int(value), "a whole number")
        elif self.is_path:
            require(isinstance(value, str | os.PathLike), "a string")
            value = os.fspath(value)
        elif self.type is str:
            check_text(name, value, self.max_length, OptionError)
            if self.pattern is not None:
                require(re.fullmatch(self.pattern[0], value), self.pattern[1])
        else:
            require(isinstance(value, self.type), f"of type {self.type.__name__}")
        return self.type(value) if self.type in (bool, int, float) else value


def option(default: Any, help: str, **details: Any) -> Any:
    """Declare a field of an `Options` class. `details` are fields of `Option`."""
    return dataclasses.field(default=default, metadata={"option": Option(default, help, **details)})


class Options:
    """The base of frozen dataclasses whose fields are declared with `option`. It validates them."""

    @classmethod
    @functools.cache
    def declared(cls: Any) -> dict[str, Option]:
        """The class's options by name."""
        options = {}
        for field in dataclasses.fields(cls):
            if declaration := field.metadata.get("option"):
                is_tuple, arguments = get_origin(field.type) is tuple, get_args(field.type)
                item_type = arguments[0] if is_tuple or type(None) in arguments else field.type
                options[field.name] = dataclasses.replace(
                    declaration, name=field.name, type=item_type, is_tuple=is_tuple
                )
        return options

    @classmethod
    def from_values(cls, values: Mapping[str, Any], **others: Any) -> Self:
        """Build it from those of `values` that are its options. `others` are its other fields."""
        return cls(**cls.pick(values), **others)

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `values` that are its options."""
        return {name: value for name, value in values.items() if name in cls.declared()}

    def __post_init__(self) -> None:
        for name, declaration in self.declared().items():
            object.__setattr__(self, name, declaration.validate(getattr(self, name), name))

    def paths(self) -> dict[str, Any]:
        """The options that are set and may name a file, by name."""
        values = {name: getattr(self, name) for name, each in self.declared().items() if each.is_path}
        return {name: value for name, value in values.items() if value}

    def map_paths(self, change: Callable[[str], str]) -> Self:
        """A copy with each path changed, those in a tuple too."""
        paths = self.paths().items()
        changed = {
            key: change(path) if isinstance(path, str) else (*map(change, path),) for key, path in paths
        }
        return dataclasses.replace(self, **changed)  # type: ignore[type-var]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RequestOptions(Options):
    """Options that know which of them the caller set, since a server has its own defaults for the rest."""

    explicit: tuple[str, ...] = dataclasses.field(default=(), compare=False, repr=False)
    """The options that were passed to the constructor or to `dataclasses.replace`, whatever their values."""

    def __new__(cls, **values: Any) -> Self:
        # `replace` passes its changes first, and then the other fields in order, starting with `explicit`.
        self, names = super().__new__(cls), [*values, "explicit"]
        if passed := names[: names.index("explicit")]:
            vars(self)["_passed"] = passed
        return self

    def __post_init__(self) -> None:
        super().__post_init__()
        named = {*self.explicit, *vars(self).pop("_passed", ())}
        declared = self.declared().items()
        explicit = (name for name, each in declared if name in named or getattr(self, name) != each.default)
        object.__setattr__(self, "explicit", tuple(explicit))


def check_keys(table: Iterable[str], known: Collection[str], prefix: str = "") -> None:
    """Refuse a key that is not known, and suggest the nearest. A known key may lie deeper, as in `a.b`."""
    for key in table:
        if key not in known or "." in key:
            names = {name.rpartition(".")[2]: name for name in known}
            close = difflib.get_close_matches(key.lower(), names, 1, 0.7)
            listed = ", ".join(name for name in known if "." not in name)
            hint = f"did you mean {names[close[0]]}?" if close else f"there are {listed}"
            raise OptionError(f"{prefix}{repr(key)[1:-1]} is not a known key; {hint}")
