"""Errors that a caller can act on. Their messages are written for users and hold no traceback."""


class ForetellError(Exception):
    """Base of every error that Foretell raises on purpose."""


class OptionError(ForetellError, ValueError):
    """An option is unknown, out of range or not supported by the model."""


class InputError(ForetellError, ValueError):
    """The input is missing, empty, truncated, corrupt or of the wrong kind."""


class ModelError(ForetellError):
    """A checkpoint cannot be found, read or run."""


class OverloadedError(ForetellError):
    """There is no room for this request now. It may succeed later."""


class UnavailableError(ForetellError):
    """The server cannot be reached, does not run this pipeline, or is shutting down."""


class AuthenticationError(ForetellError):
    """The server needs an API key, and got none or a wrong one."""


class IdleError(ForetellError):
    """The server ended a call whose client had neither sent nor read for too long."""


def check_text(
    name: str, text: object, max_length: int | None = None, error: type[ForetellError] = InputError
) -> None:
    """Refuse anything but a string that can be encoded. A lone surrogate cannot be sent or tokenized."""
    if not isinstance(text, str):
        raise error(f"{name} must be a string, not {type(text).__name__}")
    if max_length is not None and len(text) > max_length:
        raise error(f"{name} may have at most {max_length} characters, not {len(text)}")
    try:
        text.encode()
    except UnicodeEncodeError as cause:
        raise error(f"{name} is not valid Unicode at character {cause.start}") from cause
