"""The names under which streams can be followed."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from foretell.api.errors import OptionError

T = TypeVar("T")

_HANDOVER_SECONDS = 1.0  # a cancelled call takes a moment to end, and its client may have opened the next
_SILENT_SECONDS = 3.0  # a client that has sent nothing for this long may be gone
_POLL_SECONDS = 0.05


class NameInUseError(OptionError):
    """Another stream that is open has the name."""


@dataclass
class _Holder(Generic[T]):
    stream_id: str
    value: T
    heard_at: float
    """When its client last sent a message, by `time.monotonic`."""


class StreamNames(Generic[T]):
    """A value for each open, named stream.

    Each tenant has its own names, so nobody follows or writes into the stream of another API key.
    """

    def __init__(self) -> None:
        self._holders: dict[tuple[str, str], _Holder[T]] = {}

    def get(self, tenant: str, name: str) -> T | None:
        holder = self._holders.get((tenant, name))
        return holder.value if holder else None

    def of(self, tenant: str) -> list[str]:
        return sorted(name for owner, name in self._holders if owner == tenant)

    @contextlib.asynccontextmanager
    async def holding(
        self, tenant: str, name: str, stream_id: str, value: T
    ) -> AsyncIterator[Callable[[], None]]:
        """Hold a name, and give the function to call whenever the stream's client sends a message.

        A name has one stream at a time. The server takes half a minute to find a broken connection, and that
        must not lock its client out. So a new call takes the name from one that has gone silent, or at once
        from one with the same `stream_id`, which it resumes. A stream that only paused gets its name back
        when that is free.
        """
        key, asked_at = (tenant, name), time.monotonic()
        while (other := self._holders.get(key)) and other.stream_id != stream_id:
            if time.monotonic() > other.heard_at + _SILENT_SECONDS:
                break
            if other.heard_at > asked_at + _HANDOVER_SECONDS:
                raise NameInUseError(f"another stream is named {name!r}; stop it, or choose another name")
            await asyncio.sleep(_POLL_SECONDS)
        self._holders[key] = holder = _Holder(stream_id, value, time.monotonic())

        def heard() -> None:
            holder.heard_at = time.monotonic()
            self._holders.setdefault(key, holder)

        try:
            yield heard
        finally:
            if self._holders.get(key) is holder:
                del self._holders[key]
