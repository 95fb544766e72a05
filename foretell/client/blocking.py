"""The blocking client."""

import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

import grpc

from foretell.api.control import Chunk, ControlOptions, Observation
from foretell.api.events import Event, Flush, Transcript
from foretell.api.options import AudioFormat, TranscribeOptions
from foretell.api.speak import SpeakEvent, SpeakInput, SpeakOptions
from foretell.api.timing import charged
from foretell.api.vision import (
    DEFAULT_PROMPT,
    Answer,
    Delta,
    DescribeOptions,
    Message,
    Picture,
    VideoInput,
    VisionEvent,
    answer_of,
)
from foretell.client.blocking_stream import EagerStream, RemoteStream
from foretell.client.channel import DEFAULT_ADDRESS, RESUME_SECONDS, Link
from foretell.client.control import ActExchange, ControlExchange
from foretell.client.speech import SpeechExchange
from foretell.client.vision import ChatExchange, LiveWatchExchange, WatchExchange
from foretell.client.voice import SpeakExchange

if TYPE_CHECKING:
    from foretell.media.source import AudioSource


class Client:
    """A thread-safe connection to a Foretell server, with the methods of the in-process pipelines."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        ca_file: str | Path | None = None,
        resume_seconds: float = RESUME_SECONDS,
    ) -> None:
        """`address` is `HOST:PORT`, or `grpcs://HOST:PORT` for TLS. `ca_file` holds a private authority.

        `api_key` and `ca_file` default to FORETELL_API_KEY and FORETELL_CA_FILE. A speech or control stream
        that loses its server tries for `resume_seconds` to carry on.
        """
        self.address = address
        self._link = Link.open(grpc, address, api_key, ca_file, resume_seconds)

    def stream(
        self,
        chunks: Iterable[bytes | Flush],
        audio_format: AudioFormat = AudioFormat(),
        options: TranscribeOptions = TranscribeOptions(),
        *,
        live: bool = True,
        start_sample: int = 0,
        name: str | None = None,
    ) -> RemoteStream[Event]:
        """Transcribe `chunks`, which are pulled on another thread.

        It returns once the server has admitted the stream. If it raises, no chunk has been taken.
        Overlays can follow a stream that has a `name`.
        """
        exchange = SpeechExchange(audio_format, options, live=live, start_sample=start_sample, name=name)
        return RemoteStream(self._link, exchange, chunks)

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
                return charged(Transcript.from_events(events, audio.warnings), opening)

    def describe(
        self,
        pictures: Picture | list[Picture] | tuple[Picture, ...],
        prompt: str = DEFAULT_PROMPT,
        options: DescribeOptions = DescribeOptions(),
    ) -> Answer:
        """Answer one question about pictures. A string is a path, which is read here."""
        with self.chat([Message.about(pictures, prompt)], options) as events:
            return answer_of(events)

    def chat(
        self, messages: Sequence[Message], options: DescribeOptions = DescribeOptions()
    ) -> RemoteStream[Delta | Answer]:
        """The next turn of a conversation, as it is written."""
        return RemoteStream(self._link, ChatExchange(messages, options))

    def watch(
        self, inputs: Iterable[VideoInput], options: DescribeOptions = DescribeOptions(), *, live: bool = True
    ) -> RemoteStream[VisionEvent]:
        """Answer questions about frames. `inputs` is pulled on another thread.

        With `live`, a frame that a newer one overtakes is not sent.
        """
        exchange = LiveWatchExchange(options) if live else WatchExchange(options)
        return RemoteStream(self._link, exchange, inputs)

    def act(self, observation: Observation, options: ControlOptions = ControlOptions()) -> Chunk:
        """One observation by itself. A bad one raises, where a stream would give a refused chunk."""
        with RemoteStream(self._link, ActExchange(observation, options)) as chunks:
            (chunk,) = chunks
        return chunk

    def control(
        self, observations: Iterable[Observation], options: ControlOptions = ControlOptions()
    ) -> RemoteStream[Chunk]:
        """One chunk for each observation. They are read on another thread, and the newest wins."""
        return EagerStream(self._link, ControlExchange(options), observations)

    def speak(
        self, text: str | Iterable[SpeakInput], options: SpeakOptions = SpeakOptions()
    ) -> RemoteStream[SpeakEvent]:
        """Say a whole text, or its pieces, which are pulled on another thread."""
        pieces = [text] if isinstance(text, str) else text
        return RemoteStream(self._link, SpeakExchange(options), pieces)

    def close(self) -> None:
        self._link.channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
