"""Ogg pages. FFmpeg refuses a chain whose rate or channels change, so it gets one link at a time."""

from collections.abc import Iterator

from foretell.api.errors import InputError
from foretell.media.reader import Reader

MAGIC = b"OggS"
_HEADER_BYTES = 27
_MAX_PAGE_BYTES = _HEADER_BYTES + 255 + 255 * 255


def starts_link(head: bytes) -> bool:
    """Whether these bytes open a page that begins a logical stream."""
    return head.startswith(MAGIC) and len(head) > 5 and bool(head[5] & 2)


def read_link(reader: Reader) -> Iterator[bytes]:
    """Whole pages, up to the next link of the chain or the end."""
    in_body = False
    while _find_page(reader):
        header = reader.peek(_HEADER_BYTES)
        if starts_link(header) and in_body:
            return
        # A link with several streams opens with one first page for each.
        in_body = not starts_link(header)
        size = _HEADER_BYTES + header[-1]
        size += sum(reader.peek(size)[_HEADER_BYTES:])
        page = reader.read(size)
        if len(page) == size:
            yield page
        elif reader.size is not None:  # A live stream may stop anywhere.
            raise InputError("the audio is truncated: it ends inside an Ogg page")


def _find_page(reader: Reader) -> bool:
    """Pass over damage or tags to the next page. False at the end."""
    for _ in range(2 * _MAX_PAGE_BYTES):
        head = reader.peek(len(MAGIC))
        if head == MAGIC:
            return True
        if not head:
            return False
        reader.skip(1)
    raise InputError("the audio is corrupt: its Ogg pages give way to something else")
