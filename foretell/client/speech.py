"""A speech stream's messages. Audio is kept until it is acknowledged, so that the stream can resume."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace

from foretell.api.errors import InputError
from foretell.api.events import CONTEXT_FINALS, Done, Event, Final, Flush, Flushed, Partial, Progress, Stats
from foretell.api.offsets import frame_bytes
from foretell.api.options import AudioFormat, TranscribeOptions, check_stream_name
from foretell.api.v1 import speech_pb2 as pb
from foretell.api.wire import NAME_KEY
from foretell.api.wire import speech as wire
from foretell.client.exchange import Exchange

MESSAGE_BYTES = 256 << 10
STRANDED_BYTES = 16 << 20
"""Of audio, that is still taken while there is no server: a microphone cannot wait."""

_MAX_FLUSHES = 64


class SpeechExchange(Exchange[Event]):
    """Chunks that are put while the sender is busy leave as one message, so none waits for company.

    Places are counted in bytes from the start of the stream.
    """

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
        self._first, self._rate, self._frame = (
            start_sample,
            audio_format.sample_rate,
            frame_bytes(audio_format),
        )
        self.resumable = self._config.progress = self._frame > 0  # a container's bytes are not samples
        self._audio, self._kept, self._sent = bytearray(), 0, 0
        """The audio from `_kept` on, of which that before `_sent` has gone."""
        self._flushes, self._flushing = deque[int](), deque[int]()
        """Those still to be sent, and those still to be answered."""
        self._given: dict[int, float] = {}
        """By channel, where its last final ended. Split channels resume from the earliest."""
        self._repeated: dict[int, float] = {}
        self._earlier: dict[int, deque[Final]] = defaultdict(lambda: deque(maxlen=CONTEXT_FINALS))
        """By channel, the latest finals of the acknowledged audio. A resumed call starts from them."""
        self._unacknowledged: list[Final] = []
        self._stats = self._lost_stats = Stats()
        self._interrupted = deque[Final]()
        """Their audio is kept, so that the next call hears those utterances whole."""

    def opening(self) -> pb.StreamTranscribeRequest:
        if self.resumable:
            self._config.start_sample = self._first + self._kept // self._frame
            del self._config.earlier[:]
            self._config.earlier.extend(
                wire.encode_earlier(f) for some in self._earlier.values() for f in some
            )
        return pb.StreamTranscribeRequest(config=self._config)

    def rewind(self, cause: str) -> None:
        self._sent, self._repeated, self._lost_stats = self._kept, dict(self._given), self._stats
        self._flushes, self._flushing = self._flushing + self._flushes, deque()

    def resume(self) -> None:
        super().resume()
        self._interrupted.clear()

    def leftover(self) -> Final | None:
        return self._interrupted.popleft() if self._interrupted else None

    def receive(self, reply: pb.StreamTranscribeResponse) -> Event | None:
        match event := wire.decode_event(reply):
            case Progress():
                self._acknowledge(event.time)
                return None
            case Flushed() if self._flushing:
                self._forget(self._flushing.popleft())
            case Partial() | Final() if (event.start + event.end) / 2 < self._repeated.get(event.channel, 0):
                return None
            case Final(interrupted=True):
                self._interrupted.append(event)
                return None
            case Final():
                self._given[event.channel], self._stats = event.end, self._stats + event.stats
                if event.text and self.resumable:
                    self._unacknowledged.append(event)
                if not self._config.options.split_channels:
                    self._acknowledge(event.end)
            case Done():
                return replace(event, stats=event.stats + self._lost_stats)
        return event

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
            self._flushes.append(self._end)
        else:
            self._audio += piece

    @property
    def full(self) -> bool:
        most = STRANDED_BYTES if self.stranded else MESSAGE_BYTES
        return self._end - self._sent >= most or len(self._flushes) >= _MAX_FLUSHES

    @property
    def ready(self) -> bool:
        return self._sent < self._end or bool(self._flushes)

    def take(self) -> pb.StreamTranscribeRequest:
        start, stop = self._sent, self._flushes[0] if self._flushes else self._end
        if start == stop:
            self._flushing.append(self._flushes.popleft())
            return pb.StreamTranscribeRequest(flush=pb.Flush())
        self._sent = min(stop, start + MESSAGE_BYTES)
        data = bytes(self._audio[start - self._kept : self._sent - self._kept])
        if not self.resumable:
            self._forget(self._sent)
        return pb.StreamTranscribeRequest(audio=pb.AudioChunk(data=data, start_sample=self._sample(start)))

    @property
    def _end(self) -> int:
        return self._kept + len(self._audio)

    def _sample(self, place: int) -> int | None:
        return self._first + place // self._frame if self._frame else None

    def _acknowledge(self, seconds: float) -> None:
        place = (round(seconds * self._rate) - self._first) * self._frame
        self._forget(min(place, self._flushing[0] if self._flushing else self._sent))

    def _forget(self, place: int) -> None:
        if (place := place - place % (self._frame or 1)) > self._kept:
            del self._audio[: place - self._kept]
            self._kept = self.progress = place
            seconds = (self._sample(place) or 0) / self._rate
            finals, self._unacknowledged = self._unacknowledged, []
            for final in finals:
                acknowledged = (final.start + final.end) / 2 < seconds
                (self._earlier[final.channel] if acknowledged else self._unacknowledged).append(final)
