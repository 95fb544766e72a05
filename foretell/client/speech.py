"""A speech stream's messages: a caller's chunks, of any size, leave in messages of a good size."""

from collections.abc import Iterator

from foretell.api.errors import InputError
from foretell.api.events import Event, Flush
from foretell.api.offsets import SampleCounter
from foretell.api.options import AudioFormat, TranscribeOptions, check_stream_name
from foretell.api.v1 import speech_pb2 as pb
from foretell.api.wire import NAME_KEY
from foretell.api.wire import speech as wire
from foretell.client.exchange import Exchange

MESSAGE_BYTES = 256 << 10
_MAX_ITEMS = 64


class SpeechExchange(Exchange[Event]):
    """Chunks that are put while the sender is busy leave as one message, so none waits for company."""

    method = f"/{wire.SERVICE}/StreamTranscribe"
    reply = pb.StreamTranscribeResponse
    deferred = InputError

    def __init__(
        self,
        audio_format: AudioFormat,
        options: TranscribeOptions,
        *,
        live: bool,
        start_sample: int,
        name: str | None = None,
    ) -> None:
        super().__init__()
        if name is not None:
            check_stream_name(name)
            self.metadata = ((NAME_KEY, name),)
        self._config = wire.encode_config(audio_format, options, live=live, start_sample=start_sample)
        self._counter = SampleCounter(audio_format, start_sample)
        self._bytes = 0

    def opening(self) -> pb.StreamTranscribeRequest:
        return pb.StreamTranscribeRequest(config=self._config)

    def receive(self, reply: pb.StreamTranscribeResponse) -> Event | None:
        return wire.decode_event(reply)

    def pieces(self, item: bytes | Flush) -> Iterator[memoryview | Flush]:
        if isinstance(item, Flush):
            yield item
        elif isinstance(item, bytes | bytearray | memoryview):
            view = memoryview(bytes(item))
            yield from (view[at : at + MESSAGE_BYTES] for at in range(0, len(view), MESSAGE_BYTES))
        else:
            raise InputError(f"a chunk must be bytes or Flush(), not {type(item).__name__}")

    def put(self, piece: memoryview | Flush) -> None:
        if isinstance(piece, Flush):
            self._queue.append(piece)
            return
        self._bytes += len(piece)
        last = self._queue[-1] if self._queue else None
        if isinstance(last, bytearray) and len(last) + len(piece) <= MESSAGE_BYTES:
            last += piece
        else:
            self._queue.append(bytearray(piece))

    @property
    def full(self) -> bool:
        return self._bytes >= MESSAGE_BYTES or len(self._queue) >= _MAX_ITEMS

    def take(self) -> pb.StreamTranscribeRequest:
        item = self._queue.popleft()
        if isinstance(item, Flush):
            return pb.StreamTranscribeRequest(flush=pb.Flush())
        chunk = pb.AudioChunk(data=bytes(item), start_sample=self._counter.position)
        self._counter.advance(len(item))
        self._bytes -= len(item)
        return pb.StreamTranscribeRequest(audio=chunk)
