"""The client's side of each gRPC method, as a state machine with no I/O. `stream.py` runs them."""

import contextlib
import os
import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from foretell.api import wire
from foretell.api.control import Chunk, ControlOptions, Observation
from foretell.api.errors import ForetellError, InputError, OptionError
from foretell.api.events import (
    CONTEXT_FINALS,
    Done,
    Event,
    Final,
    Flush,
    Flushed,
    Partial,
    Progress,
    SpeechStarted,
    Stats,
    add_seconds,
)
from foretell.api.options import AudioFormat, TranscribeOptions, check_stream_name
from foretell.api.speak import SpeakEvent, SpeakInput, SpeakOptions, check_input
from foretell.api.v1 import control_pb2, speech_pb2, vision_pb2, voice_pb2
from foretell.api.vision import Answer, Delta, DescribeOptions, Frame, Message, Refused, VisionEvent
from foretell.media.picture import copy_if_mutable
from foretell.media.wire import encode_act, encode_chat, encode_input, encode_observation

EventT = TypeVar("EventT")

MAX_UNREAD_EVENTS = 256  # Beyond these, a stream reads no more replies.
AUDIO_MESSAGE_BYTES = 256 << 10
_MAX_OFFLINE_AUDIO_BYTES = 16 << 20  # Still read while there is no server, since a microphone cannot wait.
_MAX_QUEUED_FLUSHES = 64
_MAX_QUEUED_VIDEO_INPUTS = 16  # It takes questions to reach this, since frames replace each other.
_MAX_FRAME_ERRORS = 256
_TEXT_MESSAGE_CHARACTERS = 1 << 16
_EXPIRED_DEADLINE = 1e-9  # The policy answers `expired` to this.


class StreamProtocol(ABC, Generic[EventT]):
    """An input is `split` into pieces, which wait from `enqueue` to `dequeue`, and are then `encode`d.

    The stream calls `first_request`, `split` and `encode` without its lock, and all else with it.
    """

    method: ClassVar[str]
    """The gRPC path. Every method is called as a bidirectional stream, which is the same on the wire."""
    reply_type: ClassVar[Any]
    encodes_images: ClassVar[bool] = False
    """If so, `first_request`, `split` and `encode` may block, and must stay off an event loop."""
    deferred_errors: ClassVar[type[Exception]] = Exception
    """Such an error from the inputs is raised after the results of earlier inputs, as in process."""

    metadata: tuple[tuple[str, str], ...] = ()
    resumable = reconnecting = input_ended = False
    progress = 0
    """Grows whenever the server has finished with some input."""

    def __init__(self) -> None:
        self._queue: deque[Any] = deque()
        self.events: deque[EventT] = deque()
        """Those that the caller has not read yet."""
        self.withheld: list[EventT] = []
        """Events that the caller gets only if the stream ends without resuming."""

    @abstractmethod
    def first_request(self) -> object: ...

    @abstractmethod
    def receive(self, reply: Any) -> EventT | None:
        """The event for a reply, or None if the reply is not for the caller."""

    def split(self, item: Any) -> Iterable[Any]:
        return (item,)

    def enqueue(self, piece: Any) -> None:
        self._queue.append(piece)

    def dequeue(self) -> Any:
        return self._queue.popleft()

    def encode(self, piece: Any) -> object:
        return piece

    @property
    def full(self) -> bool:
        """Whether reading the inputs should pause."""
        return bool(self._queue)

    @property
    def has_request(self) -> bool:
        """Whether a piece may be dequeued now. Once the input has ended, all that are left may."""
        return bool(self._queue)

    @property
    def can_send(self) -> bool:
        """Whether the sender has work: a request if there is one, and otherwise the half-close."""
        return not self.reconnecting and (self.has_request or self.input_ended)

    def on_disconnect(self, cause: str) -> None:
        """The call broke. A subclass queues again, or answers itself, what that call left unanswered."""
        self.reconnecting = True

    def on_reconnect(self) -> None:
        self.reconnecting = False
        self.withheld.clear()

    def annotate_error(self, error: ForetellError) -> ForetellError:
        """The error to raise for one that ended the call."""
        return error


class TranscribeProtocol(StreamProtocol[Event]):
    """Keeps audio until the server acknowledges it, so that a new call can send it again.

    Chunks that arrive while the sender is busy leave as one message, and none waits for the next.
    Offsets count bytes from the start of the stream.
    """

    method = f"/{wire.SPEECH_SERVICE}/StreamTranscribe"
    reply_type = speech_pb2.StreamTranscribeResponse
    deferred_errors = InputError

    def __init__(
        self,
        audio_format: AudioFormat,
        options: TranscribeOptions,
        live: bool,
        start_sample: int,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self.metadata = _name_metadata(name)
        if not 0 <= start_sample < 2**63:
            raise OptionError(f"start_sample must be a position in the audio, not {start_sample}")
        self._config = speech_pb2.StreamConfig(
            format=wire.encode(speech_pb2.AudioFormat, audio_format),
            options=wire.encode(speech_pb2.TranscribeOptions, options),
            mode=speech_pb2.STREAM_MODE_LIVE if live else speech_pb2.STREAM_MODE_FILE,
            start_sample=start_sample,
        )
        self._start_sample, self._sample_rate = start_sample, audio_format.sample_rate
        self._frame_bytes = audio_format.frame_bytes
        self.resumable = self._config.progress = self._frame_bytes > 0  # A container's bytes are not samples.
        self._audio = bytearray()  # It starts at the offset `_acked`.
        self._acked = self._sent = 0
        self._unsent_flushes, self._unacked_flushes = deque[int](), deque[int]()  # offsets
        # By channel, where its last final ended, and where that was when the last call broke. Split channels
        # resume from the earliest, so the others get some of their results a second time.
        self._final_ends: dict[int, float] = {}
        self._duplicate_until: dict[int, float] = {}
        # By channel, the latest finals of acknowledged audio, which are a new call's context.
        self._earlier: dict[int, deque[Final]] = defaultdict(lambda: deque(maxlen=CONTEXT_FINALS))
        self._unacked_finals: list[Final] = []
        self._speaking: set[int] = set()  # The channels whose `SpeechStarted` has had no final yet.
        self._stats = self._broken_calls_stats = Stats()

    def first_request(self) -> speech_pb2.StreamTranscribeRequest:
        if self.resumable:
            self._config.start_sample = self._start_sample + self._acked // self._frame_bytes
            del self._config.earlier[:]
            for finals in self._earlier.values():
                brief = (replace(final, segments=(), words=()) for final in finals)
                self._config.earlier.extend(wire.encode(speech_pb2.Final, final) for final in brief)
        return speech_pb2.StreamTranscribeRequest(config=self._config)

    def split(self, item: bytes | Flush) -> Iterable[memoryview | Flush]:
        if isinstance(item, Flush):
            return (item,)
        if not isinstance(item, bytes | bytearray | memoryview):
            raise InputError(f"a chunk must be bytes or Flush(), not {type(item).__name__}")
        return _slices(memoryview(bytes(item)), AUDIO_MESSAGE_BYTES)

    def enqueue(self, piece: memoryview | Flush) -> None:
        if isinstance(piece, Flush):
            self._unsent_flushes.append(self._end)
        else:
            self._audio += piece

    def dequeue(self) -> speech_pb2.StreamTranscribeRequest:
        start, stop = self._sent, self._unsent_flushes[0] if self._unsent_flushes else self._end
        if start == stop:
            self._unacked_flushes.append(self._unsent_flushes.popleft())
            return speech_pb2.StreamTranscribeRequest(flush=speech_pb2.Flush())
        self._sent = min(stop, start + AUDIO_MESSAGE_BYTES)
        data = bytes(self._audio[start - self._acked : self._sent - self._acked])
        if not self.resumable:
            self._ack_offset(self._sent)
        chunk = speech_pb2.AudioChunk(data=data, start_sample=self._sample_at(start))
        return speech_pb2.StreamTranscribeRequest(audio=chunk)

    @property
    def full(self) -> bool:
        limit = _MAX_OFFLINE_AUDIO_BYTES if self.reconnecting else AUDIO_MESSAGE_BYTES
        return self._end - self._sent >= limit or len(self._unsent_flushes) >= _MAX_QUEUED_FLUSHES

    @property
    def has_request(self) -> bool:
        return self._sent < self._end or bool(self._unsent_flushes)

    def receive(self, reply: speech_pb2.StreamTranscribeResponse) -> Event | None:
        event: Event | Progress | None = wire.decode_oneof(reply)
        match event:
            case Progress():
                self._ack_time(event.time)
                return None
            case Flushed() if self._unacked_flushes:
                self._ack_offset(self._unacked_flushes.popleft())
            case SpeechStarted() | Partial() | Final() if self._is_duplicate(event):
                return None
            case SpeechStarted():
                self._speaking.add(event.channel)
            case Final(interrupted=True):  # Its audio is kept, so the next call gets the whole utterance.
                self.withheld.append(event)
                return None
            case Final():
                self._speaking.discard(event.channel)
                self._final_ends[event.channel] = event.end
                self._stats += event.stats
                if event.text and self.resumable:
                    self._unacked_finals.append(event)
                if not self._config.options.split_channels:
                    self._ack_time(event.end)
            case Done():
                return replace(event, stats=event.stats + self._broken_calls_stats)
        return event

    def on_disconnect(self, cause: str) -> None:
        super().on_disconnect(cause)
        self._sent = self._acked
        self._unsent_flushes, self._unacked_flushes = self._unacked_flushes + self._unsent_flushes, deque()
        self._duplicate_until, self._broken_calls_stats = dict(self._final_ends), self._stats

    def _is_duplicate(self, event: SpeechStarted | Partial | Final) -> bool:
        """Whether the caller had it from a call that broke."""
        if isinstance(event, SpeechStarted) and event.channel in self._speaking:
            return True
        return _midpoint(event) < self._duplicate_until.get(event.channel, 0)

    @property
    def _end(self) -> int:
        return self._acked + len(self._audio)

    def _sample_at(self, offset: int) -> int | None:
        return self._start_sample + offset // self._frame_bytes if self._frame_bytes else None

    def _ack_time(self, seconds: float) -> None:
        offset = (round(seconds * self._sample_rate) - self._start_sample) * self._frame_bytes
        self._ack_offset(min(offset, self._unacked_flushes[0] if self._unacked_flushes else self._sent))

    def _ack_offset(self, offset: int) -> None:
        """Drop the whole samples before `offset`. Their finals become context for a new call."""
        if (offset := offset - offset % (self._frame_bytes or 1)) > self._acked:
            del self._audio[: offset - self._acked]
            self._acked = self.progress = offset
            seconds = (self._sample_at(offset) or 0) / self._sample_rate
            finals, self._unacked_finals = self._unacked_finals, []
            for final in finals:
                acked = _midpoint(final) < seconds
                (self._earlier[final.channel] if acked else self._unacked_finals).append(final)


class ChatProtocol(StreamProtocol[Delta | Answer]):
    method = f"/{wire.VISION_SERVICE}/Chat"
    reply_type = vision_pb2.ChatResponse
    encodes_images = input_ended = True

    def __init__(self, messages: Sequence[Message], options: DescribeOptions) -> None:
        super().__init__()
        self._messages, self._options, self._encode_seconds = list(messages), options, 0.0

    def first_request(self) -> vision_pb2.ChatRequest:
        began = time.perf_counter()
        request = encode_chat(self._messages, self._options)
        self._encode_seconds = time.perf_counter() - began
        return request

    def receive(self, reply: vision_pb2.ChatResponse) -> Delta | Answer | None:
        event: Delta | Answer | None = wire.decode_oneof(reply)
        return add_seconds(event, self._encode_seconds) if isinstance(event, Answer) else event

    def annotate_error(self, error: ForetellError) -> ForetellError:
        """Name a bad picture by its path, where the server could only give its number."""
        pictures = (part for message in self._messages for part in message.parts if not isinstance(part, str))
        label, _, cause = str(error).partition(": ")
        for number, picture in enumerate(pictures, 1):
            if label == f"picture {number}" and isinstance(picture, os.PathLike):
                return InputError(f"{os.fspath(picture)}: {cause}")
        return error


class WatchProtocol(StreamProtocol[VisionEvent]):
    """With `live`, holds the newest frame until the server has taken the last one, or a question needs it.

    Flow control alone would not do: the buffers on the way hold megabytes, which is seconds of video.
    Without `live`, every input is sent, in order.
    """

    method = f"/{wire.VISION_SERVICE}/Watch"
    reply_type = vision_pb2.WatchResponse
    encodes_images = True

    def __init__(self, options: DescribeOptions, live: bool) -> None:
        super().__init__()
        self._live, self._options = live, wire.encode(vision_pb2.DescribeOptions, options)
        self._held_frame: Frame | None = None
        self._frames_in_flight = 0
        self._frame_errors: deque[tuple[float, str]] = deque(maxlen=_MAX_FRAME_ERRORS)  # time and cause

    def first_request(self) -> vision_pb2.WatchRequest:
        config = vision_pb2.WatchConfig(options=self._options, live=self._live, acknowledge=self._live)
        return vision_pb2.WatchRequest(config=config)

    def split(self, item: Any) -> Iterable[Frame | vision_pb2.WatchRequest]:
        if not isinstance(item, Frame):
            return (encode_input(item),)
        # A live frame is encoded only as it leaves, so that the camera is read as fast as it runs.
        return (Frame(copy_if_mutable(item.picture), item.time) if self._live else self.encode(item),)

    def enqueue(self, piece: Frame | vision_pb2.WatchRequest) -> None:
        if isinstance(piece, Frame):
            self._held_frame = piece
            return
        if piece.HasField("question"):
            self._release_frame()
        self._queue.append(piece)

    def dequeue(self) -> Any:
        if not self._queue:
            self._release_frame()
        return self._queue.popleft()

    def encode(self, piece: Frame | vision_pb2.WatchRequest) -> vision_pb2.WatchRequest:
        if not isinstance(piece, Frame):
            return piece
        try:
            return encode_input(piece)
        except InputError as error:
            # As in process, a bad frame matters only to a question about it. The server knows which those
            # are, so it gets an empty picture to refuse, and `receive` puts the real cause back.
            self._frame_errors.append((piece.time, str(error)))
            return encode_input(Frame(b"", piece.time))

    @property
    def full(self) -> bool:
        return len(self._queue) >= (_MAX_QUEUED_VIDEO_INPUTS if self._live else 1)

    @property
    def has_request(self) -> bool:
        may_release = self.input_ended or not self._frames_in_flight
        return bool(self._queue) or (self._held_frame is not None and may_release)

    def receive(self, reply: vision_pb2.WatchResponse) -> VisionEvent | None:
        if reply.HasField("taken"):
            self._frames_in_flight -= 1
        event: VisionEvent | None = wire.decode_oneof(reply)
        if isinstance(event, Refused) and "empty" in event.error:
            return replace(event, error=dict(self._frame_errors.copy()).get(event.time, event.error))
        return event

    def _release_frame(self) -> None:
        if self._held_frame is not None:
            self._queue.append(self._held_frame)
            self._held_frame = None
            self._frames_in_flight += 1


class ActProtocol(StreamProtocol[Chunk]):
    method = f"/{wire.CONTROL_SERVICE}/Act"
    reply_type = control_pb2.ActResponse
    encodes_images = input_ended = True

    def __init__(self, observation: Observation, options: ControlOptions) -> None:
        super().__init__()
        self._observation, self._options, self._arrival = observation, options, time.monotonic()

    def first_request(self) -> control_pb2.ActRequest:
        request = encode_act(self._observation, self._options)
        _shorten_deadline(request.observation, self._arrival)
        return request

    def receive(self, reply: control_pb2.ActResponse) -> Chunk:
        return wire.decode(Chunk, reply.chunk)


class _HeldObservation(NamedTuple):
    request: control_pb2.ControlRequest
    arrival: float


class ControlProtocol(StreamProtocol[Chunk]):
    """Holds the newest observation until the last one has its chunk, and answers those that it replaces.

    So none grows stale in the buffers on the way, and a round trip is one message in each direction.
    """

    method = f"/{wire.CONTROL_SERVICE}/Control"
    reply_type = control_pb2.ControlResponse
    encodes_images = resumable = True

    def __init__(self, options: ControlOptions, name: str | None = None) -> None:
        super().__init__()
        self.metadata = _name_metadata(name)
        self._config = control_pb2.ControlConfig(options=wire.encode(control_pb2.ControlOptions, options))
        self._held: _HeldObservation | None = None
        self._in_flight: deque[tuple[int, int]] = deque()  # episode and step
        self._disconnect_cause = ""

    def first_request(self) -> control_pb2.ControlRequest:
        return control_pb2.ControlRequest(config=self._config)

    def split(self, item: Observation) -> Iterable[_HeldObservation | Chunk]:
        arrival = time.monotonic()
        try:
            return (_HeldObservation(encode_observation(item), arrival),)
        except InputError as error:
            if not isinstance(item, Observation):
                raise
            return (Chunk(episode=item.episode, step=item.step, status="refused", error=str(error)),)

    def enqueue(self, piece: _HeldObservation | Chunk) -> None:
        if self._held is not None:
            old = self._held.request.observation
            self.events.append(Chunk(episode=old.episode, step=old.step, status="replaced"))
        if isinstance(piece, Chunk):
            self.events.append(piece)
        self._held = None if isinstance(piece, Chunk) else piece

    def dequeue(self) -> control_pb2.ControlRequest:
        assert self._held is not None
        (request, arrival), self._held = self._held, None
        self._in_flight.append((request.observation.episode, request.observation.step))
        _shorten_deadline(request.observation, arrival)
        return request

    @property
    def full(self) -> bool:
        # An observation that may be sent leaves first. As in process, only a busy policy lets it be replaced.
        return (self.has_request and not self.reconnecting) or len(self.events) >= MAX_UNREAD_EVENTS

    @property
    def has_request(self) -> bool:
        return self._held is not None and (self.input_ended or not self._in_flight)

    def receive(self, reply: control_pb2.ControlResponse) -> Chunk | None:
        if not reply.HasField("chunk"):
            return None
        chunk = wire.decode(Chunk, reply.chunk)
        self.progress += 1
        with contextlib.suppress(ValueError):
            self._in_flight.remove((chunk.episode, chunk.step))
        return chunk

    def on_disconnect(self, cause: str) -> None:
        super().on_disconnect(cause)
        self._disconnect_cause = cause
        self._report_lost()

    def on_reconnect(self) -> None:
        super().on_reconnect()
        self._report_lost()

    def _report_lost(self) -> None:
        """Answer `lost` to every open observation. None is sent twice or late: the robot has moved on."""
        if self._held is not None:
            self.dequeue()
        while self._in_flight:
            episode, step = self._in_flight.popleft()
            self.events.append(Chunk(episode=episode, step=step, status="lost", error=self._disconnect_cause))


class SpeakProtocol(StreamProtocol[SpeakEvent]):
    method = f"/{wire.VOICE_SERVICE}/Speak"
    reply_type = voice_pb2.SpeakResponse

    def __init__(self, options: SpeakOptions) -> None:
        super().__init__()
        self._config = voice_pb2.SpeakConfig(options=wire.encode(voice_pb2.SpeakOptions, options))

    def first_request(self) -> voice_pb2.SpeakRequest:
        return voice_pb2.SpeakRequest(config=self._config)

    def split(self, item: SpeakInput) -> Iterable[voice_pb2.SpeakRequest]:
        """A long text is sent in slices, so that any length fits the limit on a message."""
        check_input(item)
        pieces = _slices(item, _TEXT_MESSAGE_CHARACTERS) if isinstance(item, str) else [item]
        return (wire.encode_oneof(voice_pb2.SpeakRequest, piece) for piece in pieces)

    def receive(self, reply: voice_pb2.SpeakResponse) -> SpeakEvent | None:
        event: SpeakEvent | None = wire.decode_oneof(reply)
        return event


def _name_metadata(name: str | None) -> tuple[tuple[str, str], ...]:
    """The id lets a call that resumes the stream take its name back."""
    if name is None:
        return ()
    check_stream_name(name)
    return (wire.NAME_KEY, name), (wire.STREAM_ID_KEY, secrets.token_hex(16))


def _slices(whole: str | memoryview, size: int) -> Iterator[Any]:
    return (whole[start : start + size] for start in range(0, len(whole), size))


def _midpoint(event: SpeechStarted | Partial | Final) -> float:
    return (event.start + event.end) / 2


def _shorten_deadline(observation: control_pb2.Observation, arrival: float) -> None:
    """Take the time that an observation has spent in this client off its deadline."""
    if observation.HasField("deadline"):
        observation.deadline = max(observation.deadline - (time.monotonic() - arrival), _EXPIRED_DEADLINE)
