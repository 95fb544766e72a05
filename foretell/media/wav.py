"""WAV headers.

FFmpeg reads two seconds of a live WAV before it gives any, takes big-endian RIFX for little-endian,
and does not report a file that is shorter than its header says.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from foretell.api.errors import InputError
from foretell.media.convert import check_shape
from foretell.media.pcm import PcmDecoder
from foretell.media.reader import READ_BYTES, Reader

_MAX_FORMAT_BYTES = 18 + 0xFFFF
_EXTENSIBLE = 0xFFFE
_KINDS = {
    # By format tag and bytes a sample.
    (1, 1): "u1",
    (1, 2): "i2",
    (1, 3): "i3",
    (1, 4): "i4",
    (1, 8): "i8",
    (3, 4): "f4",
    (3, 8): "f8",
    (6, 1): "alaw",
    (7, 1): "mulaw",
}


@dataclass(frozen=True)
class WavHeader:
    pcm: PcmDecoder | None
    """None if the samples are compressed."""
    bytes_per_second: int
    data_bytes: int | None
    """None if the writer did not know."""
    end: int
    """The position at which the file claims to end."""
    minimal: bytes
    """A header with the same format and no length, to put before compressed samples for FFmpeg."""


def is_wav(head: bytes) -> bool:
    return head[:4] in (b"RIFF", b"RIFX", b"RF64", b"BW64") and head[8:12] == b"WAVE"


def read_header(reader: Reader) -> WavHeader:
    """Read up to the first sample."""
    head = reader.read(12)
    order = ">" if head.startswith(b"RIFX") else "<"
    file_end = reader.position - 4 + struct.unpack_from(f"{order}I", head, 4)[0]
    fmt = b""
    long_size = None
    while True:
        name, size = struct.unpack(f"{order}4sI", _read_all(reader, 8))
        if name == b"data":
            break
        end = reader.position + size + size % 2
        if name == b"fmt " and size <= _MAX_FORMAT_BYTES:
            fmt = _read_all(reader, size + size % 2)
        elif name == b"ds64" and size >= 16:
            (long_size,) = struct.unpack("<8xQ", _read_all(reader, 16))
        reader.skip(end - reader.position)
    if len(fmt) < 16:
        raise InputError("the audio is corrupt: its WAV header gives no format")

    tag, channels, rate, bytes_per_second, align, bits = struct.unpack_from(f"{order}HHIIHH", fmt)
    check_shape(rate, channels)
    if tag == _EXTENSIBLE and len(fmt) >= 28:
        (tag,) = struct.unpack_from(f"{order}I", fmt, 24)
    # Only 24-bit samples come in wider slots. For the others, writers get `align` wrong more than `bits`.
    width = 4 if bits == 24 and align == 4 * channels else (bits + 7) // 8
    pcm = None
    if kind := _KINDS.get((tag, width)):
        pcm = PcmDecoder(kind if kind.endswith("law") else order + kind, rate, channels)
        bytes_per_second = rate * pcm.frame_bytes
    elif order == ">":
        raise InputError("the audio's codec is not supported: compressed big-endian WAV")

    if long_size is not None:
        data_bytes = long_size if 0 < long_size < 1 << 62 else None
    elif size == 0:
        # Recorders write zero until they finish; a file that is really empty goes on to its tags.
        data_bytes = 0 if reader.peek(4) in (b"LIST", b"id3 ", b"ID3 ") else None
    else:
        # Programs that write to a pipe claim about 2 or 4 GiB.
        data_bytes = None if 0x7FFF0000 <= size <= 0x80000000 or size >= 0xFFFF0000 else size
    unknown = b"\xff" * 4
    minimal = b"RIFF" + unknown + b"WAVEfmt " + struct.pack("<I", len(fmt)) + fmt + b"data" + unknown
    return WavHeader(pcm, bytes_per_second, data_bytes, file_end, minimal)


def read_data(reader: Reader, data_bytes: int | None) -> Iterator[bytes]:
    """The samples' bytes, as they arrive."""
    if data_bytes is None:
        yield from iter(reader.read_some, b"")
        return
    left = data_bytes
    while left and (data := reader.read_some(min(left, READ_BYTES))):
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
