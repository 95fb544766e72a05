"""Finds the samples of a WAV, which may be live. FFmpeg interprets its format.

Left to itself, FFmpeg reads two seconds of a live WAV before it gives any, takes big-endian RIFX for
little-endian, and does not report a file that is shorter than its header says.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from foretell.api.errors import InputError
from foretell.media.reader import Reader

_MAX_FORMAT_BYTES = 18 + 0xFFFF
_READ_BYTES = 1 << 18
"""The most that is read at once. Smaller blocks cost more to mix down."""


class WavHeader(NamedTuple):
    minimal: bytes
    """A header with the same format and no length, for FFmpeg."""
    data_bytes: int | None
    """None if the writer did not know."""
    end: int
    """The position at which the file claims to end."""


def read_header(reader: Reader) -> WavHeader:
    """Read up to the first sample."""
    head = reader.read(12)
    magic, order = (b"RIFX", ">") if head.startswith(b"RIFX") else (b"RIFF", "<")
    file_end = reader.position - 4 + struct.unpack_from(f"{order}I", head, 4)[0]
    fmt, long_size = b"", None
    while True:
        name, size = struct.unpack(f"{order}4sI", chunk := _read_all(reader, 8))
        if name == b"data":
            break
        end = reader.position + size + size % 2
        if name == b"fmt " and size <= _MAX_FORMAT_BYTES:
            fmt = chunk + _read_all(reader, size + size % 2)
        elif name == b"ds64" and size >= 16:
            (long_size,) = struct.unpack("<8xQ", _read_all(reader, 16))
        reader.skip(end - reader.position)

    if long_size is not None:
        data_bytes = long_size if 0 < long_size < 1 << 62 else None
    elif size == 0:
        # Recorders write zero until they finish; a file that is really empty goes on to its tags.
        data_bytes = 0 if reader.peek(4) in (b"LIST", b"id3 ", b"ID3 ") else None
    else:
        # Programs that write to a pipe claim about 2 or 4 GiB.
        data_bytes = None if 0x7FFF0000 <= size <= 0x80000000 or size >= 0xFFFF0000 else size
    unknown = b"\xff" * 4
    return WavHeader(magic + unknown + b"WAVE" + fmt + b"data" + unknown, data_bytes, file_end)


def read_data(reader: Reader, data_bytes: int | None) -> Iterator[bytes]:
    """The samples' bytes, as they arrive."""
    if data_bytes is None:
        yield from iter(reader.read_some, b"")
        return
    left = data_bytes
    while left and (data := reader.read_some(min(left, _READ_BYTES))):
        left -= len(data)
        yield data
    if left:
        raise InputError(
            f"the audio is truncated: its WAV header promises {data_bytes} bytes "
            f"of samples and {data_bytes - left} follow"
        )


def _read_all(reader: Reader, count: int) -> bytes:
    data = reader.read(count)
    if len(data) < count:
        raise InputError("the audio is truncated: it ends inside its WAV header")
    return data
