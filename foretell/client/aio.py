"""The asyncio client."""

import asyncio
import time
from collections.abc import AsyncIterable, Iterable, Sequence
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
from foretell.client.aio_stream import AsyncEagerStream, AsyncRemoteStream
from foretell.client.channel import DEFAULT_ADDRESS, RESUME_SECONDS, Link
from foretell.client.control import ActExchange, ControlExchange
from foretell.client.speech import SpeechExchange
from foretell.client.vision import ChatExchange, LiveWatchExchange, WatchExchange
from foretell.client.voice import SpeakExchange

if TYPE_CHECKING:
    from foretell.media.source import AudioSource


class AsyncClient:
    """`Client` for asyncio. Make it and use it on one event loop."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        ca_file: str | Path | None = None,
        resume_seconds: float = RESUME_SECONDS,
    ) -> None:
        self.address = address
        self._link = Link.open(grpc.aio, address, api_key, ca_file, resume_seconds)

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
        """Transcribe `chunks`. The stream opens at `async with`, or else at its first event."""
        exchange = SpeechExchange(audio_format, options, live=live, start_sample=start_sample, name=name)
        return AsyncRemoteStream(self._link, exchange, chunks)

    async def transcribe(
        self,
        source: "AudioSource",
        options: TranscribeOptions = TranscribeOptions(),
        audio_format: AudioFormat | None = None,
    ) -> Transcript:
        """Transcribe a whole recording. It is decoded here, off the event loop."""
        from foretell.media.source import open_audio

        began, split = time.perf_counter(), options.split_channels
        with await asyncio.to_thread(open_audio, source, audio_format, split_channels=split) as audio:
            opening = time.perf_counter() - began
            async with self.stream(audio.chunks, audio.format, options, live=False) as events:
                whole = Transcript.from_events([event async for event in events], audio.warnings)
        return charged(whole, opening)

    async def describe(
        self,
        pictures: Picture | list[Picture] | tuple[Picture, ...],
        prompt: str = DEFAULT_PROMPT,
        options: DescribeOptions = DescribeOptions(),
    ) -> Answer:
        """Answer one question about pictures. A string is a path, which is read here."""
        async with self.chat([Message.about(pictures, prompt)], options) as events:
            return answer_of([event async for event in events])

    def chat(
        self, messages: Sequence[Message], options: DescribeOptions = DescribeOptions()
    ) -> AsyncRemoteStream[Delta | Answer]:
        """The next turn of a conversation, as it is written. Pictures are read off the event loop."""
        return AsyncRemoteStream(self._link, ChatExchange(messages, options))

    def watch(
        self,
        inputs: AsyncIterable[VideoInput] | Iterable[VideoInput],
        options: DescribeOptions = DescribeOptions(),
        *,
        live: bool = True,
    ) -> AsyncRemoteStream[VisionEvent]:
        """Answer questions about frames. With `live`, a frame that a newer one overtakes is not sent."""
        exchange = LiveWatchExchange(options) if live else WatchExchange(options)
        return AsyncRemoteStream(self._link, exchange, inputs)

    async def act(self, observation: Observation, options: ControlOptions = ControlOptions()) -> Chunk:
        """One observation by itself. A bad one raises, where a stream would give a refused chunk."""
        async with AsyncRemoteStream(self._link, ActExchange(observation, options)) as chunks:
            (chunk,) = [chunk async for chunk in chunks]
        return chunk

    def control(
        self,
        observations: AsyncIterable[Observation] | Iterable[Observation],
        options: ControlOptions = ControlOptions(),
    ) -> AsyncRemoteStream[Chunk]:
        """One chunk for each observation. The newest wins."""
        return AsyncEagerStream(self._link, ControlExchange(options), observations)

    def speak(
        self,
        text: str | AsyncIterable[SpeakInput] | Iterable[SpeakInput],
        options: SpeakOptions = SpeakOptions(),
    ) -> AsyncRemoteStream[SpeakEvent]:
        """Say a whole text, or its pieces as they come."""
        pieces = [text] if isinstance(text, str) else text
        return AsyncRemoteStream(self._link, SpeakExchange(options), pieces)

    async def close(self) -> None:
        await self._link.channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
