"""Parses a client's protobuf message, unless it would grow far larger in memory than on the wire."""

from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from foretell.api.errors import InputError

MAX_FIELDS = 50_000
"""At any depth. Two bytes can stand for an empty message, which takes about a hundred."""

_FIXED = {1: 8, 5: 4}  # bytes, by wire type
_VARINT, _DELIMITED = 0, 2

_Request = TypeVar("_Request", bound=Message)


def parse(message_type: type[_Request], data: bytes) -> _Request:
    try:
        if (
            len(data) > MAX_FIELDS
            and _count(memoryview(data), message_type.DESCRIPTOR, MAX_FIELDS) > MAX_FIELDS
        ):
            raise InputError(f"a message has over {MAX_FIELDS} fields")
        return message_type.FromString(data)
    except (DecodeError, IndexError, KeyError):
        raise InputError(f"a message is not a valid {message_type.__name__}") from None


def _count(data: memoryview, descriptor: Any, most: int) -> int:
    """It stops once it is over `most`."""
    at = count = 0
    while at < len(data) and count <= most:
        (tag, at), count = _varint(data, at), count + 1
        if tag & 7 == _VARINT:
            at = _varint(data, at)[1]
        elif tag & 7 != _DELIMITED:
            at += _FIXED[tag & 7]
        else:
            size, at = _varint(data, at)
            if (field := descriptor.fields_by_number.get(tag >> 3 & 0x1FFFFFFF)) and field.message_type:
                count += _count(data[at : at + size], field.message_type, most - count)
            elif field and field.type not in (field.TYPE_BYTES, field.TYPE_STRING):
                count += size // 8  # packed numbers
            at += size
    return count


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for place in range(10):
        value |= (data[at + place] & 0x7F) << 7 * place
        if data[at + place] < 0x80:
            return value, at + place + 1
    raise DecodeError
