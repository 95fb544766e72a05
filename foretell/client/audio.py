"""For callers that open audio themselves and hand its chunks to a stream."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

from foretell.api.events import Stats, Transcript

if TYPE_CHECKING:
    from foretell.media.source import Audio


@contextlib.contextmanager
def lent(audio: "Audio") -> Iterator["Audio"]:
    """`with audio`, for when a cancelled stream's thread may still be inside its decoder.

    Python refuses to close a generator that is running. That one closes when its thread lets go of it.
    """
    try:
        yield audio
    finally:
        with contextlib.suppress(ValueError):
            audio.close()


def charged(transcript: Transcript, opening_seconds: float) -> Transcript:
    """Add the time that opening the audio took, which the stream never saw."""
    return dataclasses.replace(transcript, stats=transcript.stats + Stats(seconds=opening_seconds))
