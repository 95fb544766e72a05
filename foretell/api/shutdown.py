"""Stops Foretell's threads before the interpreter exits.

They are daemon threads, because one may wait for ever on a caller's input. Python before 3.14 ends such a
thread with `pthread_exit` when it next asks for the GIL. If it is then inside C++ (torch, ONNX Runtime or
soxr), the unwinding aborts the process. So models and streams are closed first, and their threads awaited.
"""

import atexit
import threading
import time
import weakref
from typing import Self

THREAD_PREFIX = "foretell-"
"""The name of every thread that a model or a stream starts begins with this."""

_JOIN_SECONDS = 1.0  # a thread that is still there after this is waiting for input, which is harmless


class Closeable:
    """A base class that makes `with` call `close` at the end of its block."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


_open: weakref.WeakSet[Closeable] = weakref.WeakSet()


def close_at_exit(resource: Closeable) -> None:
    """Close this at exit if it still exists. Closing it twice must do no harm."""
    _open.add(resource)


@atexit.register
def _stop_threads() -> None:
    while _open:
        _open.pop().close()
    deadline = time.monotonic() + _JOIN_SECONDS
    for thread in threading.enumerate():
        if thread.name.startswith(THREAD_PREFIX) and thread.is_alive():
            thread.join(max(deadline - time.monotonic(), 0))
