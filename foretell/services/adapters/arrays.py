"""NumPy arrays as openpi's msgpack and OpenVLA's JSON carry them. Only plain numbers are let in."""

import base64
import math
import re
from typing import Any

import msgpack
import numpy as np

from foretell.api.errors import InputError

MAX_ITEMS = 4096
"""Of a message's maps and lists together. One byte can stand for an empty list, which takes 60 in memory."""

_MAX_DIMENSIONS = 8
_DTYPE = re.compile(r"[<>|=]?(b1|[iu][1248]|f[248])|bool|u?int(8|16|32|64)|float(16|32|64)")
_TEXT = re.compile(r"[<>|=]?[US]\d+")


def decode(data: object, dtype: object, shape: object) -> np.ndarray:
    if not (isinstance(dtype, str) and _DTYPE.fullmatch(dtype)):
        raise InputError(f"an array's dtype must be a bool, an integer or a float, not {dtype!r:.40}")
    if not (
        isinstance(shape, list)
        and len(shape) <= _MAX_DIMENSIONS
        and all(type(size) is int and size >= 0 for size in shape)
        and math.prod(size or 1 for size in shape) < 2**31
    ):
        raise InputError(f"an array's shape must be up to {_MAX_DIMENSIONS} sizes, not {shape!r:.80}")
    if not isinstance(data, bytes):
        raise InputError("an array's data must be bytes")
    if len(data) != (needed := math.prod(shape) * np.dtype(dtype).itemsize):
        raise InputError(f"an array of {dtype} {shape} takes {needed} bytes, and its data has {len(data)}")
    return np.frombuffer(data, dtype).reshape(shape)


def from_json(fields: dict[str, Any]) -> object:
    """An `object_hook`."""
    if "__numpy__" not in fields:
        return fields
    try:
        data = base64.b64decode(fields["__numpy__"], validate=True)
    except (TypeError, ValueError):
        raise InputError("an array's data must be base64") from None
    return decode(data, fields.get("dtype"), fields.get("shape"))


def to_json(array: np.ndarray) -> dict[str, Any]:
    data = base64.b64encode(array.tobytes()).decode()
    return {"__numpy__": data, "dtype": array.dtype.str, "shape": array.shape}


def unpack(data: bytes) -> dict[Any, Any]:
    items = 0

    def count(container: Any) -> Any:
        nonlocal items
        if (items := items + 1 + len(container)) > MAX_ITEMS:
            raise InputError(f"the message has over {MAX_ITEMS} values; send long lists as arrays")
        return container

    def restore(fields: dict[Any, Any]) -> object:
        if b"__ndarray__" in count(fields):
            dtype, content, shape = (fields.get(name) for name in (b"dtype", b"data", b"shape"))
            if isinstance(dtype, str) and _TEXT.fullmatch(dtype) and isinstance(content, bytes) and not shape:
                encoding = "utf-8" if "S" in dtype else "utf-32-be" if ">" in dtype else "utf-32-le"
                return content.decode(encoding).rstrip("\0")  # as `np.asarray(prompt)` gives
            return decode(content, dtype, shape)
        return fields.get(b"data") if b"__npgeneric__" in fields else fields

    try:
        value = msgpack.unpackb(
            data, object_hook=restore, list_hook=count, max_array_len=MAX_ITEMS, max_map_len=MAX_ITEMS
        )
    except InputError:
        raise
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException):
        raise InputError(f"the message is not valid msgpack of at most {MAX_ITEMS} values") from None
    if not isinstance(value, dict):
        raise InputError("the message must be a map")
    return value


def pack(fields: dict[str, Any]) -> bytes:
    def plain(array: np.ndarray) -> dict[bytes, Any]:
        return {
            b"__ndarray__": True,
            b"data": array.tobytes(),
            b"dtype": array.dtype.str,
            b"shape": array.shape,
        }

    return bytes(msgpack.packb(fields, default=plain))
