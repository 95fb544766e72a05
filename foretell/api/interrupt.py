"""Ctrl-C for the command line: finish the open outputs, then end the process with status 130.

`KeyboardInterrupt` is not used, because it lands anywhere. Imports and finalizers swallow it, C++ extensions
abort on it, and a second one breaks the clean-up after the first. Until `install` is called, nothing here
has any effect, so a Python program keeps its own handling of Ctrl-C.
"""

import atexit
import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

STATUS = 130

_FORCE_SECONDS = 3.0  # after the first Ctrl-C, another one no longer waits for an output that is blocked


@dataclass
class _State:
    finishers: list[Callable[[], object]] = field(default_factory=list)
    stop_events: list[threading.Event] = field(default_factory=list)
    deferrals: int = 0
    held: bool = False  # from `install` until `release`
    received_at: float | None = None


_state = _State()


def install() -> None:
    """Take over SIGINT, unless it is ignored, as it is in a shell's background job.

    Ctrl-C then waits for `release` or the first `finishing`, because an empty output is neither JSON nor
    WebVTT, and the command does not know its format until it has read its options.
    """
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        _state.held = True
        signal.signal(signal.SIGINT, _handle)
        # Python restores the fatal default while it shuts down, when the command has already finished.
        atexit.register(signal.signal, signal.SIGINT, signal.SIG_IGN)


def release() -> None:
    """Let Ctrl-C end the process from now on. One that has been waiting ends it here."""
    _state.held = False
    _exit_if_due()


@contextlib.contextmanager
def finishing(finish: Callable[[], object]) -> Iterator[None]:
    """Call `finish` if Ctrl-C ends the process inside this block. The innermost is called first."""
    _state.finishers.append(finish)
    try:
        release()
        yield
    finally:
        _state.finishers.remove(finish)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Make Ctrl-C wait for the end of this block, so that it never finds an output half written."""
    if threading.current_thread() is not threading.main_thread():  # Only that thread runs signal handlers.
        yield
        return
    _state.deferrals += 1
    try:
        yield
    finally:
        _state.deferrals -= 1
        _exit_if_due()


@contextlib.contextmanager
def graceful() -> Iterator[threading.Event]:
    """In this block the first Ctrl-C only sets the event, and the second ends the process."""
    _state.stop_events.append(event := threading.Event())
    try:
        yield event
    finally:
        _state.stop_events.remove(event)


def _handle(*_: object) -> None:
    if _state.stop_events and not _state.stop_events[-1].is_set():
        _state.stop_events[-1].set()
    elif _state.received_at is None:
        _state.received_at = time.monotonic()
        _exit_if_due()
    elif time.monotonic() - _state.received_at > _FORCE_SECONDS:
        os._exit(STATUS)


def _exit_if_due() -> None:
    if _state.received_at is None or _state.deferrals or _state.held:
        return
    _state.deferrals = 1  # The finishers' own blocks must not come back here.
    for finish in reversed(_state.finishers):
        with contextlib.suppress(Exception):  # One output that cannot be written must not stop the others.
            finish()
    os._exit(STATUS)
