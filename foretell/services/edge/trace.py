"""The latest messages of a named control stream, which the web page shows."""

import time
from collections import deque
from typing import NamedTuple

from foretell.api import wire

METHOD = f"/{wire.CONTROL_SERVICE}/Control"

_KEPT_REPLIES = 32  # a watcher that is further behind loses the oldest


class TracedReply(NamedTuple):
    number: int
    data: bytes
    delay: float | None
    """Seconds from its observation's arrival. None if several observations were waiting for a reply."""


class ControlTrace:
    """It only keeps references to bytes. Watchers fetch and parse them, so the robot waits for no watcher."""

    def __init__(self) -> None:
        self.request = b""
        self.replies = deque[TracedReply](maxlen=_KEPT_REPLIES)
        self.num_requests = self.num_replies = 0
        self._arrival = 0.0

    def add_request(self, data: bytes) -> None:
        self.request, self._arrival = data, time.monotonic()
        self.num_requests += 1

    def add_reply(self, data: bytes) -> None:
        self.num_replies += 1
        delay = time.monotonic() - self._arrival if self.num_replies == self.num_requests else None
        self.replies.append(TracedReply(self.num_replies, data, delay))
