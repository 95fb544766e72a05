"""Joins a codec's frames into blocks. They last about 20 ms, too short to pay for NumPy calls on each."""

from collections.abc import Iterator

import av
import numpy as np

from foretell.media.pcm import Block, to_float

_BLOCK_SAMPLES = 1 << 14
"""Small enough to reuse freed memory. In larger blocks, page faults cost nearly as much as decoding."""
_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}


class FrameBuffer:
    def __init__(self) -> None:
        self._fifo = av.AudioFifo()

    def add(self, frame: av.AudioFrame) -> Iterator[Block]:
        """Keep a frame, and give a block if one is full."""
        frame.pts = None  # The FIFO insists on timestamps without gaps.
        try:
            self._fifo.write(frame)
        except ValueError:  # The rate, layout or sample type has changed.
            yield from self.take()
            self.clear()
            self._fifo.write(frame)
        if self._fifo.samples >= _BLOCK_SAMPLES:
            yield from self.take()

    def clear(self) -> None:
        self._fifo = av.AudioFifo()

    def take(self) -> Iterator[Block]:
        """Give whatever is held."""
        frame = self._fifo.read()
        if frame is None:
            return
        kind, channels = _TYPES[frame.format.packed.name], frame.layout.nb_channels
        planes = [memoryview(plane) for plane in frame.planes]
        if frame.format.is_planar:
            values = np.stack([np.frombuffer(plane, kind, frame.samples) for plane in planes])
        else:
            values = np.frombuffer(planes[0], kind, frame.samples * channels).reshape(-1, channels).T
        yield Block(to_float(values), frame.sample_rate)
