"""Every use of Ray's private names. They are why pyproject.toml pins Ray exactly."""

import functools
from typing import Any

from foretell.services import notices
from foretell.services.config import LOOPBACK


def prepare_driver() -> None:
    """Set what `ray.init` has no arguments for."""
    from ray._private import parameter

    original = parameter.RayParams.__init__
    parameter.RayParams.__init__ = functools.partialmethod(  # type: ignore[method-assign,assignment]
        original,
        no_monitor=True,  # One machine has nothing to autoscale.
        include_log_monitor=False,  # `notices` does its job, without polling every log file.
        dashboard_agent_listen_port=0,  # The default is fixed, and a second server would collide.
    )


def prepare_worker() -> None:
    """Runs first in each of Ray's workers: moves Serve's two hard-coded wildcard binds to loopback."""
    from ray.serve._private import default_impl, replica

    for module, name in ((default_impl, "add_grpc_address"), (replica, "add_port_to_grpc_server")):
        setattr(module, name, functools.partial(_bind_loopback, getattr(module, name)))
    notices.publish()


def _bind_loopback(bind: Any, server: Any, address: str) -> Any:
    return bind(server, f"{LOOPBACK}:{address.rpartition(':')[2]}")
