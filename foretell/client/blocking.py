"""The blocking client."""

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self

import grpc

from foretell.api import wire
from foretell.api.errors import ForetellError, InputError
from foretell.api.events import Done, Event, Flush, Transcript
from foretell.api.offsets import SampleCounter
from foretell.api.options import AudioFormat, TranscribeOptions
from foretell.api.timing import charged
from foretell.api.v1 import speech_pb2 as pb
from foretell.api.v1.speech_pb2_grpc import SpeechServiceStub
from foretell.client.channel import DEFAULT_ADDRESS, channel_options, is_open, to_error
from foretell.client.outbox import Outbox, pieces

if TYPE_CHECKING:
    from foretell.media.source import AudioSource


class Client:
    """A connection to a Foretell server, with the methods of `Transcriber`. It is thread-safe."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self.address = address
        self._channel = grpc.insecure_channel(address, channel_options(address))
        self._stub = SpeechServiceStub(self._channel)

    def stream(
        self,
        chunks: Iterable[bytes | Flush],
        audio_format: AudioFormat = AudioFormat(),
        options: TranscribeOptions = TranscribeOptions(),
        *,
        live: bool = True,
        start_sample: int = 0,
    ) -> "RemoteStream":
        """Transcribe `chunks`, which are pulled on another thread.

        It returns once the server has admitted the stream. If it raises, no chunk has been taken.
        """
        config = wire.encode_config(audio_format, options, live=live, start_sample=start_sample)
        outbox = Outbox(SampleCounter(audio_format, start_sample))
        return RemoteStream(self._stub, self.address, config, outbox, iter(chunks))

    def transcribe(
        self,
        source: "AudioSource",
        options: TranscribeOptions = TranscribeOptions(),
        audio_format: AudioFormat | None = None,
    ) -> Transcript:
        """Transcribe a whole recording. It is decoded here, so it may be of any length."""
        from foretell.media.source import open_audio

        began = time.perf_counter()
        with open_audio(source, audio_format, split_channels=options.split_channels) as audio:
            opening = time.perf_counter() - began
            with self.stream(audio.chunks, audio.format, options, live=False) as events:
                return charged(Transcript.from_events(events), opening)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class RemoteStream(Iterator[Event]):
    """A stream's events. Close it, or use `with`, if you may stop before the end."""

    def __init__(
        self,
        stub: SpeechServiceStub,
        address: str,
        config: pb.StreamConfig,
        outbox: Outbox,
        chunks: Iterator[bytes | Flush],
    ) -> None:
        self._address = address
        self._outbox = outbox
        self._changed = threading.Condition()
        self._input_ended = False
        self._closed = False
        self._ended = False
        self._failure: BaseException | None = None
        self._call: Any = stub.StreamTranscribe(self._requests(config))
        if not self._call.add_callback(self._end):
            self._end()
        try:
            if not is_open(self._call.initial_metadata()):
                raise self._error()
        except BaseException:
            self.close()
            raise
        threading.Thread(target=self._pull, args=(chunks,), name="foretell-chunks", daemon=True).start()

    def __next__(self) -> Event:
        with contextlib.suppress(grpc.RpcError):
            while not self._closed:
                event = wire.decode_event(next(self._call))
                if isinstance(event, Done) and self._failure:
                    break
                if event is not None:
                    return event
        if self._closed:
            raise StopIteration
        error = self._failure or self._error()
        self.close()
        raise error

    def close(self) -> None:
        """Cancel the stream. Any thread may call this, more than once."""
        self._closed = True
        self._call.cancel()
        self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _error(self) -> ForetellError:
        return to_error(
            self._call.code(), self._call.details(), self._call.trailing_metadata(), self._address
        )

    def _end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _pull(self, chunks: Iterator[bytes | Flush]) -> None:
        try:
            for chunk in chunks:
                for piece in pieces(chunk):
                    with self._changed:
                        self._outbox.put(piece)
                        self._changed.notify_all()
                        self._changed.wait_for(lambda: self._ended or not self._outbox.full)
                if self._ended:
                    return
        except BaseException as error:
            if not self._ended:
                self._failure = error
            # As in process, the audio before a fault in the input still gets its text.
            if not isinstance(error, InputError):
                self._call.cancel()
        with self._changed:
            self._input_ended = True
            self._changed.notify_all()

    def _requests(self, config: pb.StreamConfig) -> Iterator[pb.StreamTranscribeRequest]:
        yield pb.StreamTranscribeRequest(config=config)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._ended or self._input_ended or self._outbox)
                if self._ended or not self._outbox:
                    return
                request = self._outbox.take()
                self._changed.notify_all()
            yield request
