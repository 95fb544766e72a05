"""Decodes audio that arrives in pieces."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing

from foretell.api.events import Flush
from foretell.api.options import AudioFormat
from foretell.media.container import decode_container
from foretell.media.convert import convert
from foretell.media.pcm import Block, PcmDecoder, Samples
from foretell.media.reader import Reader
from foretell.media.relay import relay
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
        blocks = _decode_container(chunks, timeline, audio_format.track)
    else:
        blocks = _decode_raw(chunks, audio_format)
    with closing(blocks):
        yield from convert(blocks, split_channels=split_channels, may_be_empty=resumed)
    return timeline.warnings


def _decode_raw(
    chunks: Iterable[bytes | Flush], audio_format: AudioFormat
) -> Generator[Block | Flush, None, None]:
    decoder = PcmDecoder(audio_format.encoding, audio_format.sample_rate, audio_format.channels)
    for chunk in chunks:
        if isinstance(chunk, Flush):
            yield chunk
        else:
            yield from decoder.decode(chunk)
    decoder.finish()


def _decode_container(
    chunks: Iterable[bytes | Flush], timeline: Timeline, track: int | None
) -> Generator[Block | Flush, None, None]:
    def decode(data: Iterator[bytes]) -> Iterator[Block]:
        return (item for item in decode_container(Reader(data), timeline, track) if isinstance(item, Block))

    with closing(relay(chunks, decode, timeline.take)) as items:
        for item in items:
            if isinstance(item, Flush):
                yield from timeline.drain()
            yield item
