"""Decodes audio that arrives in pieces."""

import itertools
import sys
import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from queue import SimpleQueue

from foretell.api.events import Flush
from foretell.api.options import AudioFormat
from foretell.media.container import decode_container
from foretell.media.convert import convert
from foretell.media.pcm import Block, PcmDecoder, Samples
from foretell.media.reader import Reader
from foretell.media.timeline import Timeline


def decode_stream(
    chunks: Iterable[bytes | Flush],
    audio_format: AudioFormat,
    *,
    split_channels: bool = False,
    resumed: bool = False,
    timeline: Timeline | None = None,
) -> Generator[Samples | Flush, None, list[str]]:
    """Yield float32 [channels, samples] at 16 kHz as soon as the bytes allow, a few seconds at most at once.

    A gap in a container's timestamps comes as one array of zeros, of any length, that takes no memory.
    The samples do not depend on where the bytes were cut. The arrays may be read-only views of the chunks.
    Each `Flush` comes out after the audio that went in before it. `chunks` is advanced on the caller's
    thread, and what it raises passes through. Bad input raises `InputError` after the audio that was good.
    A `resumed` stream may be empty. The generator returns the warnings that it logged.
    """
    timeline = timeline or Timeline()
    if audio_format.encoding == "container":
        blocks = _decode_in_thread(chunks, timeline, audio_format.track)
    else:
        decoder = PcmDecoder(audio_format.encoding, audio_format.sample_rate, audio_format.channels)
        blocks = _decode_raw(chunks, decoder)
    with closing(blocks):
        yield from convert(blocks, split_channels=split_channels, may_be_empty=resumed)
    return timeline.warnings


def _decode_raw(chunks: Iterable[bytes | Flush], decoder: PcmDecoder) -> Generator[Block | Flush, None, None]:
    for chunk in chunks:
        yield from [chunk] if isinstance(chunk, Flush) else decoder.decode(chunk)
    decoder.finish()


def _decode_in_thread(
    chunks: Iterable[bytes | Flush], timeline: Timeline, track: int | None
) -> Generator[Block | Flush, None, None]:
    """Run the blocking container decoder as a coroutine.

    FFmpeg asks for bytes through a callback, from which nothing can be yielded, and takes "none yet" for the
    end. Yet a flush must be answered while FFmpeg waits there, perhaps in the middle of a packet. So the
    decoder does its waiting on a thread of its own. The two threads take turns and never run together, which
    keeps the output deterministic.
    """
    outbox: SimpleQueue[Block | BaseException | None] = SimpleQueue()  # None asks for more bytes.
    inbox: SimpleQueue[bytes | None] = SimpleQueue()  # None says that the caller has gone.

    def switch_to_caller(block: Block | None) -> bytes:
        outbox.put(block)
        if (reply := inbox.get()) is None:
            inbox.put(None)  # For any later turn, so that unwinding cannot block.
            raise SystemExit
        return reply

    def decode() -> None:
        try:
            for block in decode_container(Reader(iter(lambda: switch_to_caller(None), b"")), timeline, track):
                switch_to_caller(block)
            outbox.put(StopIteration())
        except BaseException as error:
            outbox.put(error)

    source = itertools.chain(chunks)  # Once this has ended, it does not ask `chunks` again.
    thread = threading.Thread(target=decode, name="foretell-decoder", daemon=True)
    thread.start()
    try:
        while not isinstance(message := outbox.get(), StopIteration):
            if isinstance(message, BaseException):
                raise message
            if message is None:
                yield from timeline.take()
                inbox.put((yield from _next_bytes(source, timeline)))
            else:
                yield message
                inbox.put(b"")
    finally:
        inbox.put(None)
        if not sys.is_finalizing():  # By then daemon threads no longer run.
            thread.join()
    # Tags may follow the audio, and flushes among them still need their answer.
    while (yield from _next_bytes(source, timeline)):
        pass


def _next_bytes(source: Iterator[bytes | Flush], timeline: Timeline) -> Generator[Block | Flush, None, bytes]:
    """Answer the flushes that precede the next bytes, and return those bytes: empty at the end."""
    for chunk in source:
        if isinstance(chunk, Flush):
            yield from timeline.drain()
            yield chunk
        elif chunk:
            return chunk
    return b""
