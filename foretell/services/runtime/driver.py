"""The process that owns Ray. Only the launcher runs it, in the environment that Ray needs."""

import contextlib
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from foretell.api import errors
from foretell.services import processes
from foretell.services.runtime import notices, patches
from foretell.services.runtime.plan import Plan

_STORE = {"object_store_memory": 80 << 20}  # about the least that Ray takes: nothing is put there
_NO_TPU = {"resources": {"TPU": 0}}  # Finding a TPU would make Ray ask a metadata server about it.
_POLL_SECONDS = 0.1
_EXIT_SECONDS = 3.0


def _start(plan: Plan, deployed: list[str]) -> Callable[[], None]:
    """Returns the way to drain what it started. `deployed` gets the applications put on a cluster."""
    import ray

    cluster, node, options = plan.cluster, plan.node, plan.options
    shared: dict[str, Any] = {"log_to_driver": False}
    own: dict[str, Any] = {"address": "local", "_temp_dir": plan.ray_folder, **shared, **_STORE, **_NO_TPU}
    if cluster is None:
        assert options is not None
        scalings = [*map(options.scaling_of, options.applications)]
        patches.prepare_driver()
        cpus = sum(scaling.most * (int(scaling.cpus or 0) + 1) for scaling in scalings)
        ray.init(num_cpus=cpus, include_dashboard=False, **own)
    elif node is None:
        ray.init(cluster.head, _node_ip_address=plan.ip, **shared)
    elif node.worker_ip is None:
        patches.prepare_driver(gcs_server_port=cluster.head_port)
        dashboard: dict[str, Any] = {
            "include_dashboard": node.dashboard_port is not None,
            "dashboard_port": node.dashboard_port,
        }
        ray.init(num_cpus=node.cpus, num_gpus=node.gpus, _node_ip_address=plan.ip, **dashboard, **own)
    else:
        patches.prepare_driver()
        resources = {"num_cpus": node.cpus, "num_gpus": node.gpus, **_STORE, **_NO_TPU}
        worker = patches.start_worker_node(cluster.head, plan.ip, plan.ray_folder, **resources)
        return lambda: _drain_worker(worker)
    from foretell.services.runtime import deployment

    if options is not None:
        deployment.deploy(plan, options, deployed)
    return lambda: deployment.drain(options)


def _drain_worker(node: Any) -> None:
    def has_replica(process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.Error):
            return "ServeReplica" in " ".join(process.cmdline())
        return False

    patches.drain_node(node)
    while any(map(has_replica, processes.members(os.getpid()))):
        time.sleep(_POLL_SECONDS)


def _follow_launcher(folder: str, drain: threading.Event, deployed: list[str]) -> None:
    """The launcher holds the other end of standard input. A byte asks to drain, and its end to stop."""
    while os.read(sys.stdin.fileno(), 1):
        drain.set()
    processes.kill_session(os.getpid())
    processes.reap_children()
    shutil.rmtree(folder, ignore_errors=True)
    threading.Timer(_EXIT_SECONDS, os._exit, [0]).start()  # in case the head has died
    if deployed:
        from foretell.services.runtime import deployment

        while deployed and not deployment.running(deployed):  # The other thread is about to send them.
            time.sleep(_POLL_SECONDS)
        deployment.withdraw(deployed)
    os._exit(0)  # Ray's exit handlers would wait for the processes that were just killed.


@contextlib.contextmanager
def _token_errors() -> Iterator[None]:
    from ray.exceptions import AuthenticationError

    try:
        yield
    except AuthenticationError:
        raise errors.AuthenticationError("the cluster's head has another token than --token-file") from None


def main() -> None:
    plan, asked, deployed = Plan.load(Path(sys.argv[1]).read_text()), threading.Event(), list[str]()
    processes.adopt_orphans()
    watcher = threading.Thread(target=_follow_launcher, args=(plan.folder, asked, deployed), daemon=True)
    watcher.start()
    try:
        with notices.fatal_errors(), _token_errors():
            drain = _start(plan, deployed)
    except Exception:
        if deployed:
            from foretell.services.runtime import deployment

            deployment.withdraw(deployed)
        raise
    notices.announce("ready")
    asked.wait()
    drain()
    deployed.clear()  # Another server may take those names now.
    notices.announce("drained")
    watcher.join()


if __name__ == "__main__":
    main()
