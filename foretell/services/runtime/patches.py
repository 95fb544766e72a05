"""Every use of Ray's private names. They are why pyproject.toml pins Ray exactly."""

import functools
import time
from typing import Any

from foretell.services.config import join_address


def prepare_driver(**settings: Any) -> None:
    """Set what `ray.init` has no arguments for. `ray start` has them, but always sends a usage report."""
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
    """Serve then drains this node's replicas, and starts others elsewhere. Ray has no public call for it."""
    from ray.core.generated import autoscaler_pb2

    reason = autoscaler_pb2.DrainNodeReason.Value("DRAIN_NODE_REASON_PREEMPTION")  # type: ignore[attr-defined]
    node.get_gcs_client().drain_node(node.node_id, reason, "stopping", int(1000 * (time.time() + 1)))


def bind_to_node() -> str:
    """Call it as a replica starts. Returns the node's address, which on a single machine is loopback.

    Serve gives every replica a port of its own on all interfaces, and has no setting for it.
    """
    import ray
    from ray.serve._private import replica

    ip: str = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    bind = vars(replica)["add_port_to_grpc_server"]
    vars(replica)["add_port_to_grpc_server"] = lambda server, _: bind(server, join_address(ip, 0))
    return ip
