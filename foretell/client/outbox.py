"""Turns a caller's chunks, of any size, into messages of a good size."""

from collections import deque
from collections.abc import Iterator

from foretell.api.errors import InputError
from foretell.api.events import Flush
from foretell.api.offsets import SampleCounter
from foretell.api.v1 import speech_pb2 as pb

MESSAGE_BYTES = 256 << 10
_MAX_ITEMS = 64


class Outbox:
    """Chunks that are put while the sender is busy leave as one message, so none waits for company."""

    def __init__(self, counter: SampleCounter) -> None:
        self._counter = counter
        self._items: deque[bytearray | Flush] = deque()
        self._bytes = 0

    def __bool__(self) -> bool:
        return bool(self._items)

    @property
    def full(self) -> bool:
        return self._bytes >= MESSAGE_BYTES or len(self._items) >= _MAX_ITEMS

    def put(self, piece: memoryview | Flush) -> None:
        """Add one of `pieces`."""
        if isinstance(piece, Flush):
            self._items.append(piece)
            return
        self._bytes += len(piece)
        last = self._items[-1] if self._items else None
        if isinstance(last, bytearray) and len(last) + len(piece) <= MESSAGE_BYTES:
            last += piece
        else:
            self._items.append(bytearray(piece))

    def take(self) -> pb.StreamTranscribeRequest:
        item = self._items.popleft()
        if isinstance(item, Flush):
            return pb.StreamTranscribeRequest(flush=pb.Flush())
        chunk = pb.AudioChunk(data=bytes(item), start_sample=self._counter.position)
        self._counter.advance(len(item))
        self._bytes -= len(item)
        return pb.StreamTranscribeRequest(audio=chunk)


def pieces(chunk: bytes | Flush) -> Iterator[memoryview | Flush]:
    """Cut a chunk into pieces that each fit a message."""
    if isinstance(chunk, Flush):
        yield chunk
    elif isinstance(chunk, bytes | bytearray | memoryview):
        view = memoryview(bytes(chunk))
        yield from (view[at : at + MESSAGE_BYTES] for at in range(0, len(view), MESSAGE_BYTES))
    else:
        raise InputError(f"a chunk must be bytes or Flush(), not {type(chunk).__name__}")
