"""Validates decoded audio, mixes it down and resamples it to 16 kHz.

Every step gives the same bits however its input is divided into blocks.
"""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator

import numpy as np
import soxr

from foretell.api.errors import InputError
from foretell.api.events import Flush
from foretell.api.options import MAX_CHANNELS, MAX_SAMPLE_RATE, MIN_SAMPLE_RATE, SAMPLE_RATE
from foretell.media.mixdown import Mixdown
from foretell.media.pcm import Block, Samples, gap, is_gap

BLOCK_SECONDS = 5

_FILTERED_GAP_SECONDS = 0.25
"""A shorter gap goes through the resampler as zeros, which keeps the phase of the audio after it."""
_MAX_AMPLITUDE = 2.0**32
"""Some programs write floats on the scale of integers. Far larger values would overflow a spectrogram."""


def check_shape(rate: int, channels: int) -> None:
    if not MIN_SAMPLE_RATE <= rate <= MAX_SAMPLE_RATE:
        raise InputError(f"the sample rate is {rate} Hz, outside {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE}")
    if not 1 <= channels <= MAX_CHANNELS:
        raise InputError(f"the audio has {channels} channels, outside 1 to {MAX_CHANNELS}")


def convert(
    items: Iterable[Block | Flush], *, split_channels: bool, may_be_empty: bool = False
) -> Generator[Samples | Flush, None, None]:
    """Check, mix and resample to 16 kHz. Audio that precedes an `InputError` comes out before it."""
    mixer = _Mixer(None if split_channels else 1)
    resampler = _Resampler()
    try:
        for item in items:
            if isinstance(item, Flush):
                yield from resampler.drain()
                yield item
                continue
            check_shape(item.rate, len(item.samples))
            if is_gap(item.samples) and item.samples.shape[1] > _FILTERED_GAP_SECONDS * item.rate:
                yield from resampler.skip(mixer.channels_for(item), item.samples.shape[1], item.rate)
                continue
            for samples in _checked(item):
                yield from resampler.push(mixer.mix(item._replace(samples=samples)), item.rate)
    except InputError:
        yield from resampler.drain()
        raise
    yield from resampler.drain()
    if not (resampler.produced or may_be_empty):
        raise InputError("the audio is empty: it holds no samples")


def _checked(block: Block) -> Iterator[Samples]:
    step = BLOCK_SECONDS * block.rate
    for start in range(0, block.samples.shape[1], step):
        samples = block.samples[:, start : start + step]
        if np.abs(samples).max() <= _MAX_AMPLITUDE:  # False for NaN.
            yield samples
            continue
        bad = int((np.abs(samples) <= _MAX_AMPLITUDE).all(axis=0).argmin())
        if bad:
            yield samples[:, :bad]
        if np.isfinite(samples[:, bad]).all():
            raise InputError("the audio has samples far outside -1 to 1; check the encoding")
        raise InputError("the audio has NaN or infinite samples")


class _Mixer:
    """Keeps the channel count constant: at `channels`, or at that of the first block if None."""

    def __init__(self, channels: int | None) -> None:
        self._channels = channels
        self._mixdown: tuple[tuple[int, int, str], Mixdown] | None = None

    def channels_for(self, block: Block) -> int:
        self._channels = self._channels or len(block.samples)
        return self._channels

    def mix(self, block: Block) -> Samples:
        samples, channels = block.samples, self.channels_for(block)
        if len(samples) == channels:
            return samples
        if len(samples) < channels:
            return np.pad(samples, ((0, channels - len(samples)), (0, 0)))
        kept, surplus = samples[: channels - 1], samples[channels - 1 :]
        shape = (len(surplus), block.rate, block.layout)
        if self._mixdown is None or self._mixdown[0] != shape:
            self._mixdown = shape, Mixdown(*shape)
        return np.concatenate([kept, self._mixdown[1](surplus)])


class _Resampler:
    """A streaming resampler that can be drained, or change rate, any number of times without drift."""

    def __init__(self) -> None:
        self.produced = 0
        self._consumed: Counter[int] = Counter()  # Samples, by rate.
        self._rate = SAMPLE_RATE
        self._channels = 1
        self._stream: soxr.ResampleStream | None = None

    def push(self, samples: Samples, rate: int) -> Iterator[Samples]:
        if rate != self._rate:
            yield from self.drain()
        self._rate, self._channels = rate, len(samples)
        self._consumed[rate] += samples.shape[1]
        if rate != SAMPLE_RATE:
            if self._stream is None:
                self._stream = soxr.ResampleStream(rate, SAMPLE_RATE, self._channels)
            samples = self._stream.resample_chunk(np.ascontiguousarray(samples.T)).T
        yield from self._emit(samples)

    def skip(self, channels: int, count: int, rate: int) -> Iterator[Samples]:
        """Pass over a gap without filtering it."""
        yield from self.drain()
        self._consumed[rate] += count
        yield from self._emit(gap(channels, self._num_missing()))

    def drain(self) -> Iterator[Samples]:
        if self._stream is None:
            return
        tail = self._stream.resample_chunk(np.zeros((0, self._channels), np.float32), last=True).T
        self._stream = None
        missing = self._num_missing()
        yield from self._emit(np.pad(tail[:, :missing], ((0, 0), (0, max(0, missing - tail.shape[1])))))

    def _num_missing(self) -> int:
        # soxr rounds each run's length on its own. Rounding the total instead stops the errors adding up.
        total = round(sum(count * SAMPLE_RATE / rate for rate, count in self._consumed.items()))
        return max(0, total - self.produced)

    def _emit(self, samples: Samples) -> Iterator[Samples]:
        if samples.size:
            self.produced += samples.shape[1]
            yield samples
