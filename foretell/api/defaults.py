"""A server's own defaults for a modality's request options, and the limits that no request can loosen."""

import contextlib
import functools
import re
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from foretell.api.errors import OptionError
from foretell.api.modalities import ASR, MODALITIES
from foretell.api.options import HotWord
from foretell.api.schema import Option, RequestOptions, check_keys

OptionsT = TypeVar("OptionsT", bound=RequestOptions)


@dataclass(frozen=True)
class RequestDefaults:
    """Both tables hold plain values by option name, as the configuration file gives them."""

    modality: str = ASR.name
    defaults: dict[str, Any] = field(default_factory=dict)
    limits: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        cls = MODALITIES[self.modality].request_options
        for name in ("defaults", "limits"):
            if not isinstance(getattr(self, name), dict):
                raise OptionError(f"{name} must be a table, as in [{self.modality}.{name}]")
        if "split_channels" in self.defaults:
            raise OptionError(
                "defaults.split_channels cannot be set: the client mixes a file's channels down"
            )
        if self.limits and not any(option.is_limit for option in cls.declared().values()):
            raise OptionError(f"limits cannot be set: no option of {self.modality} is a limit")
        self.apply(cls(**self._defaults))

    @functools.cached_property
    def _defaults(self) -> dict[str, Any]:
        return _parse(self.defaults, MODALITIES[self.modality].request_options.declared(), "defaults.")

    @functools.cached_property
    def _limits(self) -> dict[str, Any]:
        declared = MODALITIES[self.modality].request_options.declared()
        return _parse(
            self.limits, {name: each for name, each in declared.items() if each.is_limit}, "limits."
        )

    def apply(self, options: OptionsT) -> OptionsT:
        """Fill in what the request did not set, unless that contradicts what it did. Then limit it."""
        for name, value in self._defaults.items():
            if name not in options.explicit:
                with contextlib.suppress(OptionError):
                    options = replace(options, **{name: value})
        limited: dict[str, Any] = {
            name: _tighter(name, getattr(options, name), limit) for name, limit in self._limits.items()
        }
        return replace(options, **limited) if limited else options


def table_keys(modality: str) -> list[str]:
    """The two tables and the keys in them, so that a key that is put beside them gets the right hint."""
    declared = MODALITIES[modality].request_options.declared().values()
    return ["defaults", "limits", *(f"{'limits' if o.is_limit else 'defaults'}.{o.name}" for o in declared)]


def _parse(table: dict[str, Any], declared: dict[str, Option], prefix: str) -> dict[str, Any]:
    """One value may stand for a list of one."""
    check_keys(table, declared, prefix)
    values = {}
    for name, value in table.items():
        if declared[name].is_tuple and not isinstance(value, list | tuple):
            value = [value]
        if declared[name].type is HotWord:
            value = [_hot_word(item, prefix + name) for item in value]
        values[name] = declared[name].validate(value, prefix + name)
    return values


def _hot_word(item: object, name: str) -> HotWord:
    # `word:2` is the command line's way to give a weight, and must not be taken for the word's spelling.
    if isinstance(item, str) and not re.search(r":\s*[\d.,]+\s*$", item):
        item = {"text": item}
    if not (isinstance(item, dict) and {"text"} <= item.keys() <= {"text", "weight"}):
        raise OptionError(f'{name} holds "word" or {{text = "word", weight = 2}}, not {item!r:.80}')
    try:
        return HotWord(**item)
    except OptionError as error:
        raise OptionError(f"{name}: {error}") from None


def _tighter(name: str, asked: tuple[float, ...], limit: tuple[float, ...]) -> tuple[float, ...]:
    """The smaller value in each dimension. One value stands for all dimensions, and none is no limit."""
    if not (asked and limit):
        return asked or limit
    size = max(len(asked), len(limit))
    if not {len(asked), len(limit)} <= {1, size}:
        raise OptionError(f"{name} has {len(asked)} values, and the server's limit has {len(limit)}")
    return tuple(min(asked[d % len(asked)], limit[d % len(limit)]) for d in range(size))
