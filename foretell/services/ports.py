"""Binding ports, with errors that a user can act on."""

import errno
import os
import socket

from foretell.api.errors import OptionError, UnavailableError
from foretell.services.config import join_address


def resolve(host: str) -> str:
    """The one IP address to listen on for `host`, IPv4 for choice."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise OptionError(f"cannot listen on {host!r}: it is not an address or a known name") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def bind(ip: str, port: int) -> socket.socket:
    """A bound socket that does not listen yet. Port 0 picks a free one."""
    sock = socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET)
    if os.name == "posix":  # On Windows this option would let a second server take the port.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        sock.bind((ip, port))
    except OSError as error:
        sock.close()
        cause = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise UnavailableError(f"cannot listen on {join_address(ip, port)}: {cause}") from None
    return sock
