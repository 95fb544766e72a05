"""`foretell serve`."""

import signal
import threading

from foretell.api.extras import require_server_extra
from foretell.cli import terminal
from foretell.services.config import ServerOptions

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def run(options: ServerOptions) -> None:
    require_server_extra("`foretell serve`", "ray")
    from foretell.services.launcher import Stopped, launch

    # A flag rather than an exception, which could land in the middle of clearing up.
    stop = threading.Event()
    for number in _STOP_SIGNALS:
        if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda *_: stop.set())
    try:
        with launch(options, stop) as server:
            terminal.say(f"Ready: gRPC on {server.grpc_address}, HTTP on http://{server.http_address}")
            server.wait(stop)
    except Stopped:
        pass
