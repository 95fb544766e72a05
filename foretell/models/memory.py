"""Returning the heap's free memory to the system."""

import ctypes
import math
import platform
import time

_TRIM = ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None
_MIN_INTERVAL_SECONDS = 1.0


class Trimmer:
    """Calls `malloc_trim`. glibc otherwise keeps every gap between tensors that live on."""

    def __init__(self) -> None:
        self._last = -math.inf

    def __call__(self) -> None:
        """Does nothing if it ran a moment ago, since the next pass must fault its pages in again."""
        if _TRIM is not None and time.monotonic() - self._last > _MIN_INTERVAL_SECONDS:
            _TRIM(0)
            self._last = time.monotonic()
