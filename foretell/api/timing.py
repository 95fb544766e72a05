"""Accounting for callers that open audio themselves and hand its chunks to a stream."""

import dataclasses

from foretell.api.events import Stats, Transcript


def charged(transcript: Transcript, opening_seconds: float) -> Transcript:
    """Add the time that opening the audio took, which the stream never saw."""
    return dataclasses.replace(transcript, stats=transcript.stats + Stats(seconds=opening_seconds))
