"""Works around https://github.com/grpc/grpc/issues/36066.

When an asyncio write meets the end of its call, gRPC replaces the server's status with INTERNAL, and drops
the replies that are still unread. A stream would then lose its last final, and not know to resume.
"""

from typing import Any, TypeVar

CallT = TypeVar("CallT")


class _Core:
    def __init__(self, core: Any) -> None:
        self._core = core

    def __getattr__(self, name: str) -> Any:
        return getattr(self._core, name)

    def set_internal_error(self, _: str) -> None:
        """The write then waits for the real status."""


def keep_status(call: CallT) -> CallT:
    """Its writes must come one at a time: no status follows a write that gRPC rejects for overlapping."""
    if hasattr(core := vars(call).get("_cython_call"), "set_internal_error"):
        vars(call)["_cython_call"] = _Core(core)
    return call
