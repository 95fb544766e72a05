"""Ends the processes of one server, and no others."""

import contextlib
import ctypes
import os
import sys
import time

import psutil

_EXIT_SECONDS = 10.0
_PR_SET_CHILD_SUBREAPER = 36


def members(leader: int) -> list[psutil.Process]:
    """The processes that descend from `leader`, which started a session, and `leader` while it lives."""
    if os.name != "posix":
        with contextlib.suppress(psutil.Error):
            return [psutil.Process(leader), *psutil.Process(leader).children(recursive=True)]
        return []
    # Ray gives workers their own process groups, and orphans lose their ancestry, but all keep the session.
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == leader and not _has_ended(process):
                found.append(process)
    return found


def _has_ended(process: psutil.Process) -> bool:
    """A process is a zombie once its first thread ends, but keeps its ports until the last one does."""
    return process.status() == psutil.STATUS_ZOMBIE and (
        sys.platform != "linux" or process.num_threads() == 1
    )


def kill_session(leader: int) -> None:
    """Kill all of `members(leader)` but the caller. It repeats, since Ray may be starting more."""
    deadline = time.monotonic() + _EXIT_SECONDS
    while time.monotonic() < deadline:
        others = [process for process in members(leader) if process.pid != os.getpid()]
        if not others:
            return
        for process in others:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)


def adopt_orphans() -> None:
    """Become the parent of descendants that lose theirs. A container's init may never reap them."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def reap_children() -> None:
    psutil.wait_procs(psutil.Process().children(), timeout=1)
