"""The names under which streams can be followed."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from foretell.api.errors import OptionError

T = TypeVar("T")

_HANDOVER_SECONDS = 1.0  # a cancelled call takes a moment to end, and its client may have opened the next


class NameInUseError(OptionError):
    """Another stream that is open has the name."""


@dataclass
class _Holder(Generic[T]):
    stream_id: str
    value: T
    ended: asyncio.Event = field(default_factory=asyncio.Event)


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
    async def holding(self, tenant: str, name: str, stream_id: str, value: T) -> AsyncIterator[T]:
        """A name has one stream at a time.

        A call with the same `stream_id` resumes that stream, and so takes the name from the broken call,
        which the server may not yet know to be broken.
        """
        key = tenant, name
        try:
            async with asyncio.timeout(_HANDOVER_SECONDS):
                while (other := self._holders.get(key)) and other.stream_id != stream_id:
                    await other.ended.wait()
        except TimeoutError:
            raise NameInUseError(
                f"another stream is named {name!r}; stop it, or choose another name"
            ) from None
        self._holders[key] = holder = _Holder(stream_id, value)
        try:
            yield value
        finally:
            if self._holders.get(key) is holder:
                del self._holders[key]
            holder.ended.set()
