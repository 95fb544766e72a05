"""What a stream needs from a voice, whether it is a Piper voice or a speech-token model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from foretell.decoding.jobs import Job, Meter

_FADE_SECONDS, _PAUSE_SECONDS = 0.005, 0.15


@dataclass
class Recording:
    """Takes one sentence's sound from its job, and keeps the times from which its words can be found."""

    sample_rate: int
    on_samples: Callable[[np.ndarray], None]
    seconds: float = 0.0
    onsets: list[float] = field(default_factory=list)
    """When each sound starts, of those that `Session.count_sounds` counts."""
    _last_sample: float | None = None

    def write(self, samples: np.ndarray) -> None:
        """Add fp32 samples. A phrase fades in, so that it does not start with a click."""
        if not len(samples):
            return
        if self._last_sample is None:
            fade = min(len(samples), round(_FADE_SECONDS * self.sample_rate))
            samples[:fade] *= np.linspace(0, 1, fade)
        self._last_sample = float(samples[-1])
        self.seconds += len(samples) / self.sample_rate
        self.on_samples(samples)

    def end_phrase(self) -> None:
        """Fade out, and pause."""
        fade = fade_out(self._last_sample or 0.0, self.sample_rate)
        self.write(np.pad(fade, (0, round(_PAUSE_SECONDS * self.sample_rate))))
        self._last_sample = None


def fade_out(last_sample: float, sample_rate: int) -> np.ndarray:
    """A short ramp down to silence, since a sudden stop would click. It is empty after silence."""
    return np.linspace(
        last_sample, 0, round(_FADE_SECONDS * sample_rate) if last_sample else 0, dtype=np.float32
    )


class Session(Protocol):
    """One stream's use of a voice. Only `synthesize` runs on the model's thread."""

    sample_rate: int
    """Of the samples that it records."""
    output_rate: int
    """Of the stream, unless the request names another."""

    def split_phrases(self, sentence: str) -> Sequence[Any]:
        """The parts to synthesize: none if there is nothing to say. Raises `InputError` if it cannot."""

    def synthesize(self, phrases: Sequence[Any], recording: Recording, meter: Meter) -> Job[bool]:
        """Record all the phrases, and return whether the model ended each before its limit."""

    def count_sounds(self, text: str) -> int:
        """The phonemes, or else the letters, that are said for the start of a sentence."""
