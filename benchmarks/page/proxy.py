"""A loopback proxy whose connections can be dropped or stalled, as on a bad network."""

import contextlib
import socket
import threading
from dataclasses import dataclass

from foretell.api.shutdown import Closeable


@dataclass(eq=False)
class _Pipe:
    """One direction of a connection."""

    source: socket.socket
    target: socket.socket
    to_server: bool
    stalled: bool = False


class Proxy(Closeable):
    """Its port is new, so a browser gives the page behind it empty storage."""

    def __init__(self, server_address: str) -> None:
        self._port, self._pipes = int(server_address.rpartition(":")[2]), set[_Pipe]()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.down = False
        """While this is set, each new connection is closed at once."""
        threading.Thread(target=self._accept, daemon=True).start()

    def drop(self, at_server: bool = True) -> None:
        """Cut the open connections. Without `at_server`, only their clients find out."""
        if not at_server:
            self.stall()
        for pipe in self._pipes.copy():
            if at_server:
                self._cut(pipe)
            elif pipe.to_server:
                _close(pipe.source)

    def stall(self, to_server: bool = True, to_client: bool = True) -> None:
        """The open connections pass nothing more, not even their closing. New ones work."""
        for pipe in self._pipes.copy():
            pipe.stalled |= to_server if pipe.to_server else to_client

    def close(self) -> None:
        _close(self._listener)
        self.drop()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):  # It has been closed.
            while client := self._listener.accept()[0]:
                server = socket.socket()
                if self.down or server.connect_ex(("127.0.0.1", self._port)):
                    _close(client, server)
                    continue
                for pipe in (_Pipe(client, server, True), _Pipe(server, client, False)):
                    pipe.target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._pipes.add(pipe)
                    threading.Thread(target=self._forward, args=(pipe,), daemon=True).start()

    def _forward(self, pipe: _Pipe) -> None:
        with contextlib.suppress(OSError):
            while data := pipe.source.recv(1 << 16):
                if not pipe.stalled:
                    pipe.target.sendall(data)
        if not pipe.stalled:
            self._cut(pipe)

    def _cut(self, pipe: _Pipe) -> None:
        self._pipes.discard(pipe)
        _close(pipe.source, pipe.target)


def _close(*sockets: socket.socket) -> None:
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)  # Closing alone would not wake a thread that waits on it.
        each.close()
