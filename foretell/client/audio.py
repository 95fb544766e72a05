"""Closing audio that a stream's own thread reads."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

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
