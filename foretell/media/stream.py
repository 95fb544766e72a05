"""Decodes audio that arrives in pieces."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing

from foretell.api.events import Flush
from foretell.api.options import AudioFormat
from foretell.media.container import Opened, decode_container
from foretell.media.convert import convert
from foretell.media.frames import FrameBuffer
from foretell.media.pcm import RAW_KINDS, Block, PcmDecoder, Samples
from foretell.media.reader import Reader
from foretell.media.relay import relay


def decode_stream(
    chunks: Iterable[bytes | Flush],
    audio_format: AudioFormat,
    *,
    split_channels: bool = False,
    resumed: bool = False,
) -> Generator[Samples | Flush, None, None]:
    """Yield float32 [channels, samples] at 16 kHz as soon as the bytes allow, a few seconds at most at once.

    The samples do not depend on where the bytes were cut. The arrays may be read-only views of the chunks.
    Each `Flush` comes out after the audio that went in before it. `chunks` is advanced on the caller's
    thread, and what it raises passes through. Bad input raises `InputError` after the audio that was good.
    A `resumed` stream may be empty.
    """
    raw = audio_format.encoding != "container"
    with closing(_decode_raw(chunks, audio_format) if raw else _decode_container(chunks)) as blocks:
        yield from convert(blocks, split_channels=split_channels, may_be_empty=resumed)


def _decode_raw(
    chunks: Iterable[bytes | Flush], audio_format: AudioFormat
) -> Generator[Block | Flush, None, None]:
    decoder = PcmDecoder(RAW_KINDS[audio_format.encoding], audio_format.sample_rate, audio_format.channels)
    for chunk in chunks:
        if isinstance(chunk, Flush):
            yield chunk
        else:
            yield from decoder.decode(chunk)
    decoder.finish()


def _decode_container(chunks: Iterable[bytes | Flush]) -> Generator[Block | Flush, None, None]:
    frames = FrameBuffer()

    def decode(data: Iterator[bytes]) -> Iterator[Block]:
        return (item for item in decode_container(Reader(data), frames) if not isinstance(item, Opened))

    return relay(chunks, decode, frames.take)
