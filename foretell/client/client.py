"""`Client` and `AsyncClient`, which have the methods of the in-process pipelines."""

import asyncio
import time
from collections.abc import AsyncIterable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import grpc

from foretell.api.control import Chunk, ControlOptions, Observation
from foretell.api.events import Event, Flush, Transcript, add_seconds
from foretell.api.options import AudioFormat, TranscribeOptions
from foretell.api.shutdown import Closeable
from foretell.api.speak import SpeakEvent, SpeakInput, SpeakOptions
from foretell.api.status import Status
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
from foretell.client import protocols
from foretell.client.connection import DEFAULT_ADDRESS, RESUME_SECONDS, connect
from foretell.client.stream import AsyncRemoteStream, RemoteStream

if TYPE_CHECKING:
    from foretell.media.source import AudioSource


class _BaseClient:
    _grpc_api: Any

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
        self._connection = connect(self._grpc_api, address, api_key, ca_file, resume_seconds)


class Client(_BaseClient, Closeable):
    """A thread-safe connection to a Foretell server. A stream's inputs are read on another thread."""

    _grpc_api = grpc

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
        """Transcribe `chunks` as they come. Overlays can follow a stream that has a `name`.

        It returns once the server has admitted the stream. If it raises, no chunk has been taken.
        """
        protocol = protocols.TranscribeProtocol(audio_format, options, live, start_sample, name)
        return RemoteStream(self._connection, protocol, chunks)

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
            open_seconds = time.perf_counter() - began
            with self.stream(audio.chunks, audio.format, options, live=False) as events:
                return add_seconds(Transcript.from_events(events, audio.warnings), open_seconds)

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
        """The next turn of a conversation, as it is generated."""
        return RemoteStream(self._connection, protocols.ChatProtocol(messages, options))

    def watch(
        self, inputs: Iterable[VideoInput], options: DescribeOptions = DescribeOptions(), *, live: bool = True
    ) -> RemoteStream[VisionEvent]:
        """Answer questions about frames. With `live`, a frame that a newer one overtakes is not sent."""
        return RemoteStream(self._connection, protocols.WatchProtocol(options, live), inputs)

    def act(self, observation: Observation, options: ControlOptions = ControlOptions()) -> Chunk:
        """Answer one observation by itself. A bad one raises, where a stream would give a refused chunk."""
        protocol, connection = protocols.ActProtocol(observation, options), self._connection
        # A unary call, because a stream would start three threads while the robot waits.
        call = connection.channel.unary_unary(protocol.method, None, protocol.reply_type.FromString)
        try:
            reply = call(protocol.first_request().SerializeToString(), metadata=connection.metadata)
        except grpc.RpcError as error:
            status = Status.of(error.code(), error.details(), error.trailing_metadata())
            raise status.to_error(connection.address) from None
        return protocol.receive(reply)

    def control(
        self,
        observations: Iterable[Observation],
        options: ControlOptions = ControlOptions(),
        *,
        name: str | None = None,
    ) -> RemoteStream[Chunk]:
        """One chunk for each observation. While the policy is busy, a newer one replaces one that waits.

        The web page can watch a stream that has a `name`.
        """
        return RemoteStream(self._connection, protocols.ControlProtocol(options, name), observations)

    def speak(
        self, text: str | Iterable[SpeakInput], options: SpeakOptions = SpeakOptions()
    ) -> RemoteStream[SpeakEvent]:
        """Say a whole text, or its pieces as they come."""
        pieces = [text] if isinstance(text, str) else text
        return RemoteStream(self._connection, protocols.SpeakProtocol(options), pieces)

    def close(self) -> None:
        self._connection.channel.close()


class AsyncClient(_BaseClient):
    """`Client` for asyncio, with the same methods. Make it and use it on one event loop.

    A stream opens at `async with`, or else at its first event. Files and pictures are read off the loop.
    """

    _grpc_api = grpc.aio

    def stream(
        self,
        chunks: AsyncIterable[bytes | Flush] | Iterable[bytes | Flush],
        audio_format: AudioFormat = AudioFormat(),
        options: TranscribeOptions = TranscribeOptions(),
        *,
        live: bool = True,
        start_sample: int = 0,
        name: str | None = None,
    ) -> AsyncRemoteStream[Event]:
        protocol = protocols.TranscribeProtocol(audio_format, options, live, start_sample, name)
        return AsyncRemoteStream(self._connection, protocol, chunks)

    async def transcribe(
        self,
        source: "AudioSource",
        options: TranscribeOptions = TranscribeOptions(),
        audio_format: AudioFormat | None = None,
    ) -> Transcript:
        from foretell.media.source import open_audio

        began, split = time.perf_counter(), options.split_channels
        with await asyncio.to_thread(open_audio, source, audio_format, split_channels=split) as audio:
            open_seconds = time.perf_counter() - began
            async with self.stream(audio.chunks, audio.format, options, live=False) as events:
                transcript = Transcript.from_events([event async for event in events], audio.warnings)
        return add_seconds(transcript, open_seconds)

    async def describe(
        self,
        pictures: Picture | list[Picture] | tuple[Picture, ...],
        prompt: str = DEFAULT_PROMPT,
        options: DescribeOptions = DescribeOptions(),
    ) -> Answer:
        async with self.chat([Message.about(pictures, prompt)], options) as events:
            return answer_of([event async for event in events])

    def chat(
        self, messages: Sequence[Message], options: DescribeOptions = DescribeOptions()
    ) -> AsyncRemoteStream[Delta | Answer]:
        return AsyncRemoteStream(self._connection, protocols.ChatProtocol(messages, options))

    def watch(
        self,
        inputs: AsyncIterable[VideoInput] | Iterable[VideoInput],
        options: DescribeOptions = DescribeOptions(),
        *,
        live: bool = True,
    ) -> AsyncRemoteStream[VisionEvent]:
        return AsyncRemoteStream(self._connection, protocols.WatchProtocol(options, live), inputs)

    async def act(self, observation: Observation, options: ControlOptions = ControlOptions()) -> Chunk:
        async with AsyncRemoteStream(self._connection, protocols.ActProtocol(observation, options)) as chunks:
            (chunk,) = [chunk async for chunk in chunks]
        return chunk

    def control(
        self,
        observations: AsyncIterable[Observation] | Iterable[Observation],
        options: ControlOptions = ControlOptions(),
        *,
        name: str | None = None,
    ) -> AsyncRemoteStream[Chunk]:
        return AsyncRemoteStream(self._connection, protocols.ControlProtocol(options, name), observations)

    def speak(
        self,
        text: str | AsyncIterable[SpeakInput] | Iterable[SpeakInput],
        options: SpeakOptions = SpeakOptions(),
    ) -> AsyncRemoteStream[SpeakEvent]:
        pieces = [text] if isinstance(text, str) else text
        return AsyncRemoteStream(self._connection, protocols.SpeakProtocol(options), pieces)

    async def close(self) -> None:
        await self._connection.channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
