"""The sample offsets that audio messages carry."""

from foretell.api.errors import InputError
from foretell.api.options import AudioFormat

_SAMPLE_BYTES = {"s16le": 2, "f32le": 4, "mulaw": 1, "alaw": 1}


def frame_bytes(audio_format: AudioFormat) -> int:
    """Of one sample of every channel. 0 in a container."""
    return _SAMPLE_BYTES.get(audio_format.encoding, 0) * audio_format.channels


class SampleCounter:
    """Follows a stream's position, so that the client can label chunks and the server can check them."""

    def __init__(self, audio_format: AudioFormat, start_sample: int) -> None:
        self._frame_bytes = frame_bytes(audio_format)
        self._start_sample = start_sample
        self._bytes = 0

    @property
    def position(self) -> int | None:
        """The sample that holds the next byte. None in a container, whose bytes are not samples."""
        return self._start_sample + self._bytes // self._frame_bytes if self._frame_bytes else None

    def advance(self, size: int) -> None:
        self._bytes += size

    def check(self, claimed: int) -> None:
        """Refuse a chunk that does not start where the last one ended."""
        expected = self.position
        if expected is None:
            raise InputError("a chunk's start_sample needs a raw encoding, not a container")
        if claimed != expected:
            fault = "a gap" if claimed > expected else "an overlap"
            raise InputError(f"the audio has {fault}: a chunk starts at sample {claimed}, not {expected}")
