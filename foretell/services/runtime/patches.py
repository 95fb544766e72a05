"""Every use of Ray's private names. They are why pyproject.toml pins Ray exactly."""

import functools
import time
from collections.abc import Callable
from typing import Any

from foretell.services.config import LOOPBACK
from foretell.services.runtime import notices


def prepare_driver(**settings: Any) -> None:
    """Set what `ray.init` has no arguments for."""
    from ray._private import parameter

    original = parameter.RayParams.__init__
    parameter.RayParams.__init__ = functools.partialmethod(  # type: ignore[method-assign,assignment]
        original,
        no_monitor=True,  # Nothing here can add machines.
        include_log_monitor=False,  # `notices` does its job, without polling every log file.
        dashboard_agent_listen_port=0,  # The default is fixed, and a second server would collide.
        **settings,
    )


def start_worker_node(head: str, ip: str, folder: str, **resources: Any) -> Any:
    """As `ray start --address` does, without its search for this machine's address."""
    from ray._private import node, parameter

    settings = parameter.RayParams(gcs_address=head, node_ip_address=ip, temp_dir=folder, **resources)
    return node.Node(settings, head=False, shutdown_at_exit=False, spawn_reaper=False)


def drain_node(node: Any) -> None:
    """Serve then stops this node's replicas gracefully, and starts others elsewhere."""
    from ray.core.generated import autoscaler_pb2

    reason = autoscaler_pb2.DrainNodeReason.Value("DRAIN_NODE_REASON_PREEMPTION")  # type: ignore[attr-defined]
    node.get_gcs_client().drain_node(node.node_id, reason, "stopping", int(1000 * (time.time() + 1)))


def grpc_options() -> dict[str, Any]:
    """Those with which Serve was started."""
    from ray.serve.context import _get_global_client

    client = _get_global_client()
    assert client is not None
    return dict(client.get_serve_details()["grpc_options"])


def before_shutdown(notify: Callable[[], None]) -> None:
    """Serve waits for a replica's calls before it stops it, and never tells the replica."""
    from ray.serve._private.replica import Replica

    original = Replica._perform_graceful_shutdown

    async def shut_down(self: Any) -> None:
        notify()
        await original(self)  # type: ignore[no-untyped-call]

    Replica._perform_graceful_shutdown = shut_down  # type: ignore[method-assign]


def prepare_worker() -> None:
    """Runs first in each of Ray's workers: moves Serve's two hard-coded wildcard binds to loopback."""
    from ray.serve._private import default_impl, replica

    for module, name in ((default_impl, "add_grpc_address"), (replica, "add_port_to_grpc_server")):
        setattr(module, name, functools.partial(_bind_loopback, getattr(module, name)))
    notices.publish()


def _bind_loopback(bind: Any, server: Any, address: str) -> Any:
    return bind(server, f"{LOOPBACK}:{address.rpartition(':')[2]}")
