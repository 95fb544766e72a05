"""From any rate and channel count to what speech models hear.

Every step gives the same bits however its input is divided into blocks.
"""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator

import numpy as np
import soxr

from foretell.api.errors import InputError
from foretell.api.events import Flush
from foretell.api.options import MAX_CHANNELS, MAX_SAMPLE_RATE, MIN_SAMPLE_RATE, SAMPLE_RATE
from foretell.media.pcm import Block, Samples

BLOCK_SECONDS = 5

_MAX_AMPLITUDE = 2.0**32
"""Admits floats left on an integer scale. Far larger ones would overflow in a power spectrum."""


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
            for samples in _checked(item):
                yield from resampler.push(mixer.mix(samples), item.rate)
    except InputError:
        yield from resampler.drain()
        raise
    yield from resampler.drain()
    if not (resampler.produced or may_be_empty):
        raise InputError("the audio is empty: it holds no samples")


def _checked(block: Block) -> Iterator[Samples]:
    check_shape(block.rate, len(block.samples))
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

    _STRIDE = 31
    """Polarity is judged on one sample in this many: a prime, which common tones do not lock to."""

    def __init__(self, channels: int | None) -> None:
        self._channels = channels
        self._seen = 0
        # A head start, so that faint noise at the beginning does not pass for reversed polarity.
        self._agreement = 0.02

    def mix(self, samples: Samples) -> Samples:
        channels = self._channels = self._channels or len(samples)
        if len(samples) == channels:
            return samples
        if len(samples) < channels:
            return np.pad(samples, ((0, channels - len(samples)), (0, 0)))
        if channels == 1:
            return self._mean(samples)
        return np.concatenate([samples[: channels - 1], self._mean(samples[channels - 1 :])])

    def _mean(self, samples: Samples) -> Samples:
        # Not np.mean, whose order of addition depends on the block's shape.
        total: Samples = samples[0] + (self._aligned(samples) if len(samples) == 2 else samples[1])
        for channel in samples[2:]:
            total += channel
        total *= np.float32(1 / len(samples))
        return total[np.newaxis]

    def _aligned(self, stereo: Samples) -> Samples:
        """The right channel, inverted while the sum so far is about 20 dB weaker than the difference.

        A miswired cable gives channels that cancel, and would otherwise give silence and no error.
        """
        count = stereo.shape[1]
        first = -self._seen % self._STRIDE
        self._seen += count
        left, right = stereo[:, first :: self._STRIDE].astype(np.float64)
        # The floor means that one loud sample cannot use up the head start.
        evidence = np.maximum(100 * (left + right) ** 2 - (left - right) ** 2, -0.005)
        agreement = np.cumsum(np.append(self._agreement, evidence))
        self._agreement = agreement[-1]
        channel: Samples = stereo[1]
        if agreement.min() >= 0:
            return channel
        inverted = np.repeat(agreement < 0, self._STRIDE)[self._STRIDE - first :][:count]
        return np.where(inverted, -channel, channel)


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

    def drain(self) -> Iterator[Samples]:
        if self._stream is None:
            return
        tail = self._stream.resample_chunk(np.zeros((0, self._channels), np.float32), last=True).T
        self._stream = None
        # soxr rounds each run's length on its own. Rounding the total instead stops the errors adding up.
        total = round(sum(count * SAMPLE_RATE / rate for rate, count in self._consumed.items()))
        owed = max(0, total - self.produced)
        yield from self._emit(np.pad(tail[:, :owed], ((0, 0), (0, max(0, owed - tail.shape[1])))))

    def _emit(self, samples: Samples) -> Iterator[Samples]:
        if samples.size:
            self.produced += samples.shape[1]
            yield samples
