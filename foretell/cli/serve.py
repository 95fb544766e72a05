"""`foretell serve` and `foretell node`."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator

from foretell.api import interrupt
from foretell.cli import terminal
from foretell.services.config import Cluster, Node, ServerOptions

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextlib.contextmanager
def _signals() -> Iterator[tuple[threading.Event, threading.Event]]:
    """Any signal sets the first event. All but a first SIGTERM set the second too, which means at once.

    They are flags rather than an exception, which could land in the middle of clearing up. After Ctrl-C,
    the command exits with 130 once the block has ended.
    """
    from foretell.services.launcher import Stopped

    stop, hurry = threading.Event(), threading.Event()
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        if stop.is_set() or number != signal.SIGTERM:
            hurry.set()
        stop.set()

    for number in _STOP_SIGNALS:
        if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, note)
    with contextlib.suppress(Stopped):
        yield stop, hurry
    if signal.SIGINT in received:
        sys.exit(interrupt.STATUS)


def run(options: ServerOptions, cluster: Cluster | None = None) -> None:
    from foretell.services.launcher import launch

    with _signals() as (stop, hurry), launch(options, stop, cluster) as server:
        secure = options.access.tls_certificate is not None
        grpc, http = (
            f"{'grpcs://' * secure}{server.grpc_address}",
            f"http{'s' * secure}://{server.http_address}",
        )
        terminal.say(f"Ready: gRPC on {grpc}, HTTP on {http}")
        server.wait(stop)
        if cluster is not None:  # Nothing else would take the applications off it.
            server.drain()
        elif not hurry.is_set():
            server.drain(hurry)


def run_node(cluster: Cluster, node: Node) -> None:
    from foretell.services.launcher import launch_node

    with _signals() as (stop, hurry), launch_node(cluster, node, stop) as running:
        terminal.say(f"Ready: {'the head' if node.worker_ip is None else 'a worker'} of {cluster.head}")
        running.wait(stop)
        if not hurry.is_set():
            running.drain(hurry)
