"""Mixes channels down to one, for speech: dialogue is favoured, and no channel cancels another.

Gains change every 10 ms and follow only the audio before that, so the mix adds no delay. The steps are
counted from the first sample, so it gives the same bits however its input is divided into blocks.
"""

import av
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from foretell.media.pcm import Samples

_STEPS_PER_SECOND = 100
_LEVEL_STEPS = 8
"""Levels and correlations are measured over 80 ms."""
_ACTIVITY_STEPS = 200
"""The centre channel counts as active through pauses of up to 2 s."""

_WEIGHTS = {"FL": 0.7, "FR": 0.7, "FLC": 0.7, "FRC": 0.7, "LFE": 0.2, "LFE2": 0.2}
_SURROUND_WEIGHT = 0.5
"""These weights are relative to a centre channel of weight 1."""
_DUCKED = 0.2
"""The gain of all other channels while the centre is active."""
_INVERTED = -1 / 3
"""The gain of a channel that opposes the mix. At -1, whatever the two do have in phase would cancel."""
_OPPOSED, _ALIGNED = -0.4, 0.2
"""The correlations at which a channel is inverted, and restored."""

_Values = NDArray[np.float64]


class Mixdown:
    def __init__(self, channels: int, rate: int, layout: str) -> None:
        names = _channel_names(channels, layout)
        centre = names.index("FC") if "FC" in names else None
        others = [index for index in range(channels) if index != centre]
        self._centre, self._others = centre, others
        if centre is None:
            # The mean of two channels. More are turned down less, so that a voice on one stays audible.
            self._weights = [(2 * channels) ** -0.5] * channels
        else:
            self._weights = [_WEIGHTS.get(names[index], _SURROUND_WEIGHT) for index in others]
        self._sums = [_ChannelSum(rate, ducks=False) for _ in others[1:]]
        self._last = _ChannelSum(rate, ducks=True)

    def __call__(self, samples: Samples) -> Samples:
        parts = (samples[i] * np.float32(w) for i, w in zip(self._others, self._weights, strict=True))
        total: Samples = next(parts)
        for channel_sum, part in zip(self._sums, parts, strict=True):
            total = channel_sum.add(total, part)
        if self._centre is not None:
            total = self._last.add(samples[self._centre], total)
        return total[np.newaxis]


def _channel_names(channels: int, layout: str) -> list[str]:
    """FFmpeg's names. Six or eight unnamed channels are most often 5.1 or 7.1, with the centre third."""
    try:
        names = [channel.name for channel in av.AudioLayout(layout).channels]
    except ValueError:
        names = []
    if len(names) == channels and "NONE" not in names:
        return names
    return ["FL", "FR", "FC"] + [""] * (channels - 3) if channels in (6, 8) else [""] * channels


class _ChannelSum:
    """Adds a signal to a reference, inverted while they oppose, and optionally ducked under it."""

    def __init__(self, rate: int, *, ducks: bool) -> None:
        self._step, self._stride = rate // _STEPS_PER_SECOND, max(rate // 8000, 1)
        self._ducks = ducks
        self._ramp = np.arange(1, self._step + 1, dtype=np.float32) / self._step
        self._partial_step = np.zeros((2, 0), np.float32)  # Both signals, since the last whole step.
        self._products = np.zeros((3, _LEVEL_STEPS - 1))
        self._levels = np.zeros((2, _ACTIVITY_STEPS - 1))
        self._inverted = False
        self._gains = np.ones(2, np.float32)  # At the start and the end of the partial step.

    def add(self, reference: Samples, signal: Samples) -> Samples:
        done = self._partial_step.shape[1]
        both = np.concatenate([self._partial_step, [reference, signal]], axis=1)
        whole = both.shape[1] - both.shape[1] % self._step
        self._partial_step = both[:, whole:].copy()
        gains = self._gains
        if whole:
            gains = np.append(gains, self._next_gains(both[:, :whole].reshape(2, -1, self._step)))
            self._gains = gains[-2:]
        if (gains != 1).any():
            ramps = gains[:-1, np.newaxis] + np.diff(gains)[:, np.newaxis] * self._ramp
            signal = np.multiply(signal, ramps.ravel()[done : done + len(signal)])
        return reference + signal

    def _next_gains(self, steps: Samples) -> Samples:
        """The gain that each of these whole steps, [2, steps, samples], leaves for the step after it."""
        # Differences at about 8 kHz stress the band of speech, so that hum and bass do not decide.
        a, b = np.diff(np.ascontiguousarray(steps[:, :, :: self._stride]))
        new = [(x * y).sum(axis=1) for x, y in ((a, a), (b, b), (a, b))]
        products = np.concatenate([self._products, new], axis=1)
        self._products = products[:, len(a) :]
        sums = products[:, : len(a)].copy()
        for at in range(1, _LEVEL_STEPS):  # Not np.sum, whose order of addition depends on the shape.
            sums += products[:, at : at + len(a)]
        signs = []
        for correlation in (2 * sums[2] / (sums[0] + sums[1] + 1e-12)).tolist():
            self._inverted = correlation < (_ALIGNED if self._inverted else _OPPOSED)
            signs.append(_INVERTED if self._inverted else 1.0)
        gains = np.array(signs, np.float32)
        if self._ducks:
            gains[self._active(sums[:2])] *= np.float32(_DUCKED)
        return gains

    def _active(self, levels: _Values) -> NDArray[np.bool_]:
        """Whether the reference swings by 6 dB, as steady noise does not, and is within 25 dB of the rest."""
        levels = np.concatenate([self._levels, levels], axis=1)
        self._levels = levels[:, 1 - _ACTIVITY_STEPS :]
        reference, rest = sliding_window_view(levels, _ACTIVITY_STEPS, axis=1)
        peak = reference.max(axis=1)
        active: NDArray[np.bool_] = (peak > 4 * reference.min(axis=1)) & (300 * peak > rest.max(axis=1))
        return active
