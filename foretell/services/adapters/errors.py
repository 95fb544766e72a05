"""Typed errors to HTTP statuses, with a body of OpenAI's shape on every route."""

from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from foretell.api.errors import (
    AuthenticationError,
    IdleError,
    InputError,
    OptionError,
    OverloadedError,
    UnavailableError,
)
from foretell.api.status import Status
from foretell.services.adapters.models import NotServedError

_KINDS: list[tuple[type[Exception], int, str]] = [
    (OptionError, 400, "invalid_value"),
    (InputError, 400, "invalid_input"),
    (AuthenticationError, 401, "invalid_api_key"),
    (IdleError, 408, "idle"),
    (NotServedError, 404, "model_not_found"),
    (OverloadedError, 429, "rate_limit_exceeded"),
    (UnavailableError, 503, "unavailable"),
]
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_Fields = TypeVar("_Fields", bound="Fields")


class FieldError(OptionError):
    def __init__(self, param: str, problem: str) -> None:
        super().__init__(f"{param}: {problem}")
        self.param = param


class Fields(BaseModel):
    """A request's fields. One that is not listed is refused, and a null counts as left out."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls: type[_Fields], fields: object) -> _Fields:
        try:
            return cls.model_validate(_without_nulls(fields))
        except ValidationError as error:
            first = error.errors()[0]
            problem = {
                "extra_forbidden": "this server does not support it",
                "literal_error": f"this server supports only {first.get('ctx', {}).get('expected')}",
            }.get(first["type"], first["msg"].removeprefix("Value error, "))
            raise FieldError(".".join(map(str, first["loc"]))[:200] or "the body", problem) from None
        except RecursionError:
            raise InputError("the request is nested too deeply") from None

    def given(self, *names: str) -> dict[str, Any]:
        """Those of these fields that the client sent. The others are left to the server's defaults."""
        return {name: getattr(self, name) for name in names if name in self.model_fields_set}


def _without_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """Its HTTP status, and OpenAI's error object."""
    code: str | None
    if isinstance(error, HTTPException):
        status, code, message = error.status_code, None, error.detail
    else:
        status, code = next(((s, c) for kind, s, c in _KINDS if isinstance(error, kind)), (500, None))
        message = Status.from_error(error).details
    kind = "server_error" if status >= 500 else "invalid_request_error"
    param = error.param.encode(errors="replace").decode() if isinstance(error, FieldError) else None
    return status, {"message": message, "type": kind, "param": param, "code": code}


def respond(error: Exception) -> JSONResponse:
    status, fields = describe(error)
    return JSONResponse({"error": fields}, status, _HEADERS.get(status))
