"""Blocks of float32 samples, made from decoded frames or from raw bytes cut anywhere."""

from collections.abc import Iterator
from typing import NamedTuple, cast

import av
import numpy as np
from numpy.typing import NDArray

from foretell.api.errors import InputError

Samples = NDArray[np.float32]
"""[channels, samples], with full scale at 1."""

SAMPLE_BYTES = {"u8": 1, "alaw": 1, "mulaw": 1} | {
    f"{kind}{order}": int(kind[1:]) // 8
    for kind in ("s16", "s24", "s32", "s64", "f32", "f64")
    for order in ("le", "be")
}
"""The size of a sample in each raw encoding, by FFmpeg's name for it."""

_MAX_BYTES = 1 << 18
"""The most that is converted at once, so that memory does not follow the size of a chunk."""
_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}


class Block(NamedTuple):
    """Decoded audio at its own rate."""

    samples: Samples
    rate: int
    layout: str = ""
    """FFmpeg's name for the channel layout, such as `5.1(side)`, where the input gives one."""


class Silence(bytes):
    """Zero bytes that are part of a gap. The type lets a reader skip them without scanning them."""


def gap(channels: int, count: int) -> Samples:
    """Silence of any length that takes no memory: every element is a view of one zero."""
    return np.broadcast_to(np.float32(0), (channels, count))


def is_gap(samples: Samples) -> bool:
    """Whether `gap` made these samples. It does not scan them."""
    return samples.shape[-1] > 1 and not any(samples.strides) and not samples.flat[0]


def to_float(values: NDArray[np.generic]) -> Samples:
    """Scale integers to full scale 1. Native float32 is returned as it is."""
    if values.dtype == np.float32:
        return values.astype(np.float32, copy=False)
    # Doubles beyond float32 become infinite, and `convert` then refuses them.
    with np.errstate(over="ignore", invalid="ignore"):
        samples = values.astype(np.float32)
    if values.dtype.kind != "f":
        samples *= np.float32(2.0 ** (1 - 8 * values.itemsize))
    if values.dtype.kind == "u":
        samples -= np.float32(1)
    return samples


def frame_samples(frame: av.AudioFrame) -> Samples:
    kind, channels = _TYPES[frame.format.packed.name], frame.layout.nb_channels
    planes = [memoryview(plane) for plane in frame.planes]
    if frame.format.is_planar:
        return to_float(np.stack([np.frombuffer(plane, kind, frame.samples) for plane in planes[:channels]]))
    return to_float(np.frombuffer(planes[0], kind, frame.samples * channels).reshape(-1, channels).T)


class PcmDecoder:
    """Decodes interleaved samples, keeping any part of a sample until the rest arrives."""

    def __init__(self, encoding: str, rate: int, channels: int, layout: str = "") -> None:
        self._codec = cast(av.AudioCodecContext, av.CodecContext.create(f"pcm_{encoding}", "r"))
        self._codec.sample_rate, self._codec.layout = rate, "mono"  # It is de-interleaved afterwards.
        self._rate, self._channels, self._layout = rate, channels, layout
        self._rest = b""
        self.frame_bytes = channels * SAMPLE_BYTES[encoding]

    def decode(self, data: bytes) -> Iterator[Block]:
        if isinstance(data, Silence) and not self._rest and not len(data) % self.frame_bytes:
            yield Block(gap(self._channels, len(data) // self.frame_bytes), self._rate)
            return
        data = self._rest + data
        whole = len(data) - len(data) % self.frame_bytes
        self._rest = data[whole:]
        step = _MAX_BYTES - _MAX_BYTES % self.frame_bytes
        for start in range(0, whole, step):
            for frame in self._codec.decode(av.Packet(data[start : min(start + step, whole)])):
                yield Block(frame_samples(frame).reshape(-1, self._channels).T, self._rate, self._layout)

    def finish(self) -> None:
        if self._rest:
            raise InputError(
                f"the audio is truncated: it ends {len(self._rest)} of {self.frame_bytes} bytes into a "
                "sample; check the encoding and the channel count"
            )
