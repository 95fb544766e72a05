"""What a codec is."""

from typing import Protocol

from torch import Tensor


class Decoding(Protocol):
    """One phrase's state."""

    def push(self, codes: Tensor, *, last: bool) -> Tensor:
        """fp32 samples on the CPU, for [frames, slots] of new codes. Some may be held until the `last`."""


class Codec(Protocol):
    sample_rate: int
    frame_samples: int
    size: int
    """Codes in a codebook."""
    first_frames: int
    """To push at first. Later pushes may be larger, which costs less."""

    def start(self) -> Decoding: ...
