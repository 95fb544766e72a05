"""Options and events to `foretell.v1` messages and back, with a module for each service."""

MAX_MESSAGE_BYTES = 32 << 20
"""The largest message that either side accepts."""

OPEN_KEY = "foretell-open"
"""The response header that tells a client that its stream was admitted and its config is good."""

NAME_KEY = "foretell-name"
"""The request header that names a speech stream, so that overlays can follow it."""
