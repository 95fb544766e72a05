"""Accounting for callers that open an input themselves and hand its content to a stream."""

import dataclasses
from typing import TypeVar

from foretell.api.events import Stats, Transcript
from foretell.api.vision import Answer

_Result = TypeVar("_Result", Transcript, Answer)


def charged(result: _Result, opening_seconds: float) -> _Result:
    """Add the time that opening the input took, which the stream never saw."""
    return dataclasses.replace(result, stats=result.stats + Stats(seconds=opening_seconds))
