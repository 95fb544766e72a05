"""The asyncio client."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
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

Chunks = AsyncIterable[bytes | Flush] | Iterable[bytes | Flush]


class AsyncClient:
    """`Client` for asyncio. Make it and use it on one event loop."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self.address = address
        self._channel = grpc.aio.insecure_channel(address, channel_options(address))
        self._stub = SpeechServiceStub(self._channel)

    def stream(
        self,
        chunks: Chunks,
        audio_format: AudioFormat = AudioFormat(),
        options: TranscribeOptions = TranscribeOptions(),
        *,
        live: bool = True,
        start_sample: int = 0,
    ) -> "AsyncRemoteStream":
        """Transcribe `chunks`. The stream opens at `async with`, or else at its first event."""
        config = wire.encode_config(audio_format, options, live=live, start_sample=start_sample)
        outbox = Outbox(SampleCounter(audio_format, start_sample))
        return AsyncRemoteStream(self._stub, self.address, config, outbox, chunks)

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
                return charged(Transcript.from_events([event async for event in events]), opening)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class AsyncRemoteStream(AsyncIterator[Event]):
    """A stream's events. Close it, or use `async with`, if you may stop before the end."""

    def __init__(
        self, stub: Any, address: str, config: pb.StreamConfig, outbox: Outbox, chunks: Chunks
    ) -> None:
        self._stub = stub
        self._address = address
        self._config = config
        self._outbox = outbox
        self._chunks = chunks
        self._filled = asyncio.Event()
        self._drained = asyncio.Event()
        self._input_ended = False
        self._closed = False
        self._failure: Exception | None = None
        self._call: Any = None
        self._tasks: list[asyncio.Task[None]] = []

    async def __anext__(self) -> Event:
        try:
            await self._open()
            while not self._closed and (message := await self._read()):
                event = wire.decode_event(message)
                if isinstance(event, Done) and self._failure:
                    raise self._failure
                if event is not None:
                    return event
            raise StopAsyncIteration
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        """Cancel the stream. Any task may call this, more than once."""
        self._closed = True
        if self._call is not None:
            self._call.cancel()
        for task in self._tasks:
            task.cancel()

    async def __aenter__(self) -> Self:
        try:
            await self._open()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _open(self) -> None:
        if self._call is not None or self._closed:
            return
        self._call = self._stub.StreamTranscribe()
        self._tasks.append(asyncio.create_task(self._send()))
        if is_open(await self._call.initial_metadata()):
            self._tasks.append(asyncio.create_task(self._pull()))
        elif not self._closed:
            raise await self._error()

    async def _read(self) -> pb.StreamTranscribeResponse | None:
        try:
            message = await self._call.read()
            return None if message is grpc.aio.EOF else message
        except grpc.aio.AioRpcError:
            pass
        except asyncio.CancelledError:
            # gRPC raises this for a cancelled call too. Only the task's own cancellation must go on.
            task = asyncio.current_task()
            if task is None or task.cancelling():
                raise
        if self._closed:
            return None
        raise self._failure or await self._error()

    async def _error(self) -> ForetellError:
        call = self._call
        return to_error(
            await call.code(), await call.details(), await call.trailing_metadata(), self._address
        )

    async def _pull(self) -> None:
        try:
            async with contextlib.aclosing(_iterate(self._chunks)) as chunks:
                async for chunk in chunks:
                    for piece in pieces(chunk):
                        self._outbox.put(piece)
                        self._filled.set()
                        while self._outbox.full:
                            self._drained.clear()
                            await self._drained.wait()
        except Exception as error:
            if not self._call.done():
                self._failure = error
            # As in process, the audio before a fault in the input still gets its text.
            if not isinstance(error, InputError):
                self._call.cancel()
        self._input_ended = True
        self._filled.set()

    async def _send(self) -> None:
        # A write fails only when the call has ended, and the reader reports why.
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await self._call.write(pb.StreamTranscribeRequest(config=self._config))
            while self._outbox or not self._input_ended:
                if self._outbox:
                    request = self._outbox.take()
                    self._drained.set()
                    await self._call.write(request)
                else:
                    self._filled.clear()
                    await self._filled.wait()
            await self._call.done_writing()


async def _iterate(chunks: Chunks) -> AsyncGenerator[bytes | Flush, None]:
    if isinstance(chunks, AsyncIterable):
        async for chunk in chunks:
            yield chunk
    elif isinstance(chunks, Sequence):
        for chunk in chunks:
            yield chunk
    else:
        # Any other iterator may block for as long as it likes. It gets its own thread, which unlike an
        # executor's cannot starve other streams or keep the program from exiting.
        wanted: SimpleQueue[Future[Any] | None] = SimpleQueue()
        Thread(target=_fetch, args=(iter(chunks), wanted), name="foretell-chunks", daemon=True).start()
        try:
            while True:
                future: Future[Any] = Future()
                wanted.put(future)
                if (item := await asyncio.wrap_future(future)) is _END:
                    return
                yield item
        finally:
            wanted.put(None)


_END = object()


def _fetch(chunks: Any, wanted: "SimpleQueue[Future[Any] | None]") -> None:
    while (future := wanted.get()) and future.set_running_or_notify_cancel():
        try:
            future.set_result(next(chunks, _END))
        except Exception as error:
            future.set_exception(error)
