"""What every service's messages have: enums, unset fields and `Stats`."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from foretell.api.errors import OptionError
from foretell.api.events import Stats
from foretell.api.v1 import stats_pb2

_Choice = TypeVar("_Choice")
_Message = TypeVar("_Message")


def choice(name: str, number: int, numbers: Mapping[_Choice, int], default: _Choice) -> _Choice:
    if number == 0:
        return default
    for value, candidate in numbers.items():
        if candidate == number:
            return value
    raise OptionError(f"this version of Foretell does not know {name} number {number}")


def fields(message: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(message, name) for name in names}


def present(message: Any, *names: str) -> dict[str, Any]:
    """Of fields whose zero means something, those that were set. The others keep their Python defaults."""
    return fields(message, *filter(message.HasField, names))


def encode_fields(message_type: Callable[..., _Message], options: object) -> _Message:
    """Options whose message has the same fields."""
    try:
        return message_type(**vars(options))
    except (TypeError, ValueError) as error:
        raise OptionError(f"the options cannot be sent: {error}") from None


def encode_stats(stats: Stats) -> stats_pb2.Stats:
    return stats_pb2.Stats(**vars(stats))


def decode_stats(message: stats_pb2.Stats) -> Stats:
    counts = fields(message, "tokens", "passes", "decode_seconds", "seconds")
    return Stats(lossy=tuple(message.lossy), **counts)
