"""The layout of MP4, M4A and MOV."""

from foretell.media.reader import Reader

_MAX_LOOKAHEAD = 1 << 20


def is_mp4(head: bytes) -> bool:
    return head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")


def index_comes_first(reader: Reader) -> bool:
    """Whether the `moov` box precedes the samples, so that they can be decoded as they arrive."""
    offset = 0
    while offset < _MAX_LOOKAHEAD:
        header = reader.peek(offset + 8)[offset:]
        size, name = int.from_bytes(header[:4]), header[4:]
        if name in (b"moov", b"mdat") or size < 8:
            return name == b"moov"
        offset += size
    return False
