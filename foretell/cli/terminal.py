"""Standard error: notices and errors. Nothing from a model, a server or a file's name acts on a terminal."""

import io
import logging
import re
import sys

# Control characters, direction overrides, and the surrogates that stand for a file name's stray bytes.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """One line of text that a terminal only displays."""
    return _UNSAFE.sub(lambda match: " " if match[0].isspace() else "\ufffd", text)


def escape_json(line: str) -> str:
    """JSON may hold some unsafe characters raw. As escapes they mean the same."""
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", line)


def say(message: str) -> None:
    print("\n".join(map(plain, message.split("\n"))), file=sys.stderr, flush=True)


def error(message: str) -> None:
    say(f"error: {message}")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        say(prefix + self.format(record))


def set_up() -> None:
    """Write UTF-8 whatever the locale, and show Foretell's log records."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    logger = logging.getLogger("foretell")
    logger.handlers = [_Handler()]
    logger.propagate = False
    logging.getLogger("foretell.services").setLevel(logging.INFO)
