"""Checks the boxes of an MP4, M4A or MOV file.

FFmpeg builds an index with an entry for every sample that a header claims, so 3 kB can cost it gigabytes.
The size of the index is therefore checked against the size of the input before FFmpeg sees it.
"""

import struct
from collections.abc import Iterator

from foretell.api.errors import InputError
from foretell.media.reader import READ_BYTES, Reader

DEMUXER_NAMES = frozenset({"mov,mp4,m4a,3gp,3g2,mj2", "mov", "mp4", "m4a", "3gp", "3g2", "mj2"})

_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip", b"pnot", b"uuid", b"junk")
_PARENTS = frozenset(b"moov hoov trak mdia minf stbl edts dinf udta tref mvex moof traf".split())
_MAX_DEPTH = 11
"""FFmpeg reads no box that is nested deeper."""
_MAX_BOX_BYTES = 1 << 27
_TO_THE_END = 1 << 62
_BASE_ENTRIES = 1 << 20
"""Index entries that an input of any size may have: six hours of AAC, and about 40 MB of index."""


def is_mp4(head: bytes) -> bool:
    return head[4:8] in _FIRST_BOXES


def is_streamable(reader: Reader) -> bool:
    """Whether the index precedes the samples, and is small enough to allow for an input of any size."""
    offset = 0
    while offset < _MAX_BOX_BYTES:
        name, _, size = _header(reader.peek(offset + 16)[offset:])
        if name == b"mdat" or size > _MAX_BOX_BYTES:
            return False
        offset += size
        if name == b"moov":
            return _index_entries(reader.peek(offset)) <= _BASE_ENTRIES
    return False


def check_file(reader: Reader) -> int:
    """Refuse a file whose index claims more than it can hold. Return the position at which it should end."""
    start = reader.position
    for _ in checked_bytes(reader):
        pass
    end = reader.position
    reader.seek(start)
    return end


def checked_bytes(reader: Reader) -> Iterator[bytes]:
    """One MP4's boxes, each after its index entries are counted. In a file, the samples are skipped."""
    entries, indexed, fragmented = 0, False, False
    while head := reader.peek(8):
        name, _, size = _header(reader.peek(16) if head.startswith(b"\0\0\0\1") else head)
        if name == b"ftyp" and indexed:  # Another file follows, which FFmpeg would pass over.
            break
        end = reader.position + size
        indexed |= name in (b"moov", b"hoov")
        fragmented |= name == b"moof"
        if name != b"mdat":
            box = reader.read(min(size, _MAX_BOX_BYTES + 1))
            entries += _index_entries(box)
            # A real file has at most about two entries for each of its bytes.
            if len(box) > _MAX_BOX_BYTES or entries > _BASE_ENTRIES + 2 * (reader.size or reader.position):
                raise InputError("the input is truncated or corrupt: its index lists more than it can hold")
            yield box
        elif reader.size is not None:
            reader.seek(reader.size if size == _TO_THE_END else end)
        else:
            while reader.position < end and (
                data := reader.read_some(min(end - reader.position, READ_BYTES))
            ):
                yield data
            if reader.position < end and size != _TO_THE_END and not fragmented:  # Fragments may be live.
                raise InputError("the audio is truncated: part of it is missing")
    if not indexed:
        raise InputError("the input is truncated: the index of this MP4 (its moov box) is missing")


def _header(data: bytes | memoryview) -> tuple[bytes, int, int]:
    """A box's name, the size of its header, and its whole size: huge if it runs to the end."""
    size, header = int.from_bytes(data[:4]), 8
    if size == 1:
        size, header = int.from_bytes(data[8:16]), 16
    return bytes(data[4:8]), header, size if size >= header else _TO_THE_END


def _leaves(data: memoryview, depth: int = 0) -> Iterator[tuple[bytes, memoryview]]:
    while len(data) >= 8 and depth <= _MAX_DEPTH:
        name, header, size = _header(data)
        if name in _PARENTS:
            yield from _leaves(data[header:size], depth + 1)
        else:
            yield name, data[header:size]
        data = data[size:]


def _index_entries(boxes: bytes) -> int:
    """About the most index entries that FFmpeg would make of these boxes."""
    samples = chunks = chunk_samples = 0
    edits = 1
    for name, body in _leaves(memoryview(boxes)):
        count = int.from_bytes(body[4:8])
        if name in (b"stsz", b"stz2"):
            samples += int.from_bytes(body[8:12])
        elif name == b"trun":
            samples += count
        elif name in (b"stco", b"co64"):
            chunks += count
        elif name == b"stsc":
            table = body[8 : 8 + 12 * min(count, max(len(body) - 8, 0) // 12)]
            chunk_samples = max(chunk_samples, 0, *(n for (n,) in struct.iter_unpack(">4xI4x", table)))
        elif name == b"elst":
            edits = max(edits, count)
        elif name == b"cmov":
            raise InputError("the input's format is not supported: QuickTime with a compressed header")
    # Uncompressed audio has an entry for 160 samples or more. Each edit in an edit list may repeat them all.
    return max(samples, chunks * chunk_samples // 160) * edits
