"""Ends the processes of one server, and no others."""

import contextlib
import os
import time

import psutil

_EXIT_SECONDS = 10.0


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
            if os.getsid(process.pid) == leader and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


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
