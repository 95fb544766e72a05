"""Typed errors to gRPC statuses and back."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from grpc import StatusCode

from foretell.api import errors
from foretell.api.errors import ForetellError, OverloadedError, UnavailableError

KIND_KEY = "foretell-error"
"""The trailer that names the kind of error, since two kinds share a status code."""

# Details travel percent-encoded in a trailer, and clients refuse trailers above 8 KiB.
_MAX_ENCODED_BYTES = 6000

_KINDS: dict[str, tuple[type[ForetellError], StatusCode]] = {
    "option": (errors.OptionError, StatusCode.INVALID_ARGUMENT),
    "input": (errors.InputError, StatusCode.INVALID_ARGUMENT),
    "model": (errors.ModelError, StatusCode.FAILED_PRECONDITION),
    "overloaded": (errors.OverloadedError, StatusCode.RESOURCE_EXHAUSTED),
    "unavailable": (errors.UnavailableError, StatusCode.UNAVAILABLE),
    "authentication": (errors.AuthenticationError, StatusCode.UNAUTHENTICATED),
    "idle": (errors.IdleError, StatusCode.DEADLINE_EXCEEDED),
}


@dataclass(frozen=True)
class Status:
    """How a call failed."""

    code: StatusCode
    details: str
    kind: str = ""

    @classmethod
    def from_error(cls, error: BaseException) -> "Status":
        """Only the messages of Foretell's own errors are fit for clients; a bug's stays on the server."""
        if not isinstance(error, ForetellError):
            return cls(StatusCode.INTERNAL, "the server failed unexpectedly; its log has the cause")
        details = _fitted(str(error))
        for kind, (error_type, code) in _KINDS.items():
            if isinstance(error, error_type):
                return cls(code, details, kind)
        return cls(StatusCode.INTERNAL, details)

    @classmethod
    def of(cls, code: StatusCode, details: str | None, trailers: Iterable[Any] | None) -> "Status":
        """From a call that has ended."""
        return cls(code, details or "", next((value for key, value in trailers or () if key == KIND_KEY), ""))

    @property
    def trailers(self) -> tuple[tuple[str, str]]:
        return ((KIND_KEY, self.kind),)

    def to_error(self, address: str) -> ForetellError:
        """The error that a client of the server at `address` raises."""
        if self.kind in _KINDS:
            return _KINDS[self.kind][0](self.details)
        # Without a kind, the status comes from gRPC itself or from something between the two ends.
        if self.code in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED, StatusCode.DEADLINE_EXCEEDED):
            return UnavailableError(f"no connection to a Foretell server at {address} ({self.details})")
        if self.code is StatusCode.UNIMPLEMENTED:
            return UnavailableError(f"the server at {address} does not run this pipeline")
        if self.code is StatusCode.RESOURCE_EXHAUSTED:
            return OverloadedError(self.details)
        return ForetellError(f"{self.details} ({self.code.name} from {address})")


def _fitted(message: str) -> str:
    """The message, or as much of it as a trailer holds and then an ellipsis."""
    text = message[: _MAX_ENCODED_BYTES + 1].encode(errors="replace").decode()
    sizes = accumulate(1 if " " <= c <= "~" and c != "%" else 3 * len(c.encode()) for c in text)
    kept = sum(size <= _MAX_ENCODED_BYTES for size in sizes)
    return text if kept == len(text) else text[:kept] + "\u2026"
