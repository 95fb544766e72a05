"""The process that owns Ray. Only the launcher runs it, in the environment that Ray needs."""

import contextlib
import logging
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

import psutil

from foretell.api import errors
from foretell.services import environment, notices, patches, processes
from foretell.services.config import LOOPBACK, ServerOptions
from foretell.services.plan import Plan

# Only batches above 100 kB pass through the store, and each is dropped as soon as it is read.
_STORE = {"object_store_memory": 256 << 20}
_NO_TPU = {"resources": {"TPU": 0}}  # Finding a TPU would make Ray ask a metadata server about it.
_POLL_SECONDS = 0.1
_EXIT_SECONDS = 3.0


def _start(plan: Plan, deployed: list[str]) -> Callable[[], None]:
    """Returns the way to drain what it started. `deployed` gets the applications put on a cluster."""
    import ray

    cluster, node, options = plan.cluster, plan.node, plan.options
    shared: dict[str, Any] = {
        "log_to_driver": False,
        "runtime_env": {"worker_process_setup_hook": environment.HOOK},
    }
    own: dict[str, Any] = {"address": "local", "_temp_dir": plan.folder, **shared, **_STORE, **_NO_TPU}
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
        worker = patches.start_worker_node(cluster.head, plan.ip, plan.folder, **resources)
        return lambda: _drain_worker(worker)
    if options is not None:
        _deploy(plan, options, deployed)
    return lambda: _drain_applications(options)


def _deploy(plan: Plan, options: ServerOptions, deployed: list[str]) -> None:
    import ray
    from ray import serve

    from foretell.services.applications import EDGE, assemble

    scalings, total = [*map(options.scaling_of, options.applications)], ray.cluster_resources()
    for kind, each in (("CPU", [s.cpus or 1 for s in scalings]), ("GPU", [s.gpus for s in scalings])):
        if (needed := sum(n * s.replicas for n, s in zip(each, scalings, strict=True))) > total.get(kind, 0):
            raise errors.OptionError(
                f"the replicas need {needed:g} {kind}s, and the nodes offer {total.get(kind, 0):g}"
            )
    nodes = sum(node["Alive"] for node in ray.nodes())  # type: ignore[no-untyped-call]
    if options.front_doors > nodes:
        raise errors.OptionError(f"{options.front_doors} front doors need a node each, and there are {nodes}")
    grpc_port, http_port = plan.proxy_ports
    logging_config = {"log_level": logging.WARNING, "enable_access_log": False}
    serve.start(
        http_options={"host": LOOPBACK, "port": http_port},
        grpc_options={
            "port": grpc_port,
            "grpc_servicer_functions": ["foretell.services.tunnel.add_to_server"],
            "enable_reflection": False,
        },
        logging_config=logging_config,
    )
    # Serve may have been running already, on other ports.
    proxy = patches.grpc_options()
    if not any("foretell" in name for name in proxy["grpc_servicer_functions"]):
        raise errors.OptionError("Serve is already running on this cluster, without Foretell's gRPC options")
    names = (*options.applications, EDGE)
    if taken := _running(names):
        raise errors.UnavailableError(f"the cluster is running an application named {taken[0]} already")
    # Its proxy routes gRPC only to applications that have an HTTP prefix.
    targets = [
        serve.RunTarget(
            assemble(options, name, proxy["port"], plan.ip),
            name,
            None if name == EDGE else f"/{name}",
            logging_config,
        )
        for name in names
    ]
    deployed += names if plan.cluster else ()
    try:
        serve.run_many(targets)
    except RuntimeError:
        _raise_replica_error(names)
        raise


def _raise_replica_error(names: Collection[str]) -> None:
    """A replica's notices go to its own node's launcher, but Serve keeps its traceback."""
    from ray import serve

    for name, application in serve.status().applications.items():
        for deployment in application.deployments.values():
            if name in names and deployment.status == "DEPLOY_FAILED":
                if found := re.findall(
                    r"^foretell\.api\.errors\.(\w+): (.*)", deployment.message, re.MULTILINE
                ):
                    raise getattr(errors, found[-1][0], errors.ForetellError)(found[-1][1])
                cause = deployment.message.strip().rpartition("\n")[2]
                raise errors.UnavailableError(f"{name} failed to start: {cause}")


def _running(names: Collection[str]) -> list[str]:
    from ray import serve

    found = serve.status().applications
    return [name for name in names if name in found and found[name].status != "DELETING"]


def _withdraw(names: Collection[str]) -> None:
    """Serve drains these applications, and removes them, in its own time."""
    # Serve does not answer a deletion, and one that is still on its way is lost when this process ends.
    while names and (names := _running(names)):
        from ray import serve

        for name in names:
            serve.delete(name, _blocking=False)
        time.sleep(_POLL_SECONDS)


def _drain_applications(options: ServerOptions | None) -> None:
    """The front door goes last, so that it delivers the finals."""
    from ray import serve

    from foretell.services.applications import EDGE

    running = serve.status().applications.keys()
    for names in ({*(running if options is None else options.applications)} - {EDGE}, running & {EDGE}):
        _withdraw(names)
        while names & serve.status().applications.keys():
            time.sleep(_POLL_SECONDS)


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
    while deployed and not _running(deployed):  # The other thread is about to send them.
        time.sleep(_POLL_SECONDS)
    _withdraw(deployed)
    os._exit(0)  # Ray's exit handlers would wait for the processes that were just killed.


@contextlib.contextmanager
def _token_errors() -> Iterator[None]:
    from ray.exceptions import AuthenticationError

    try:
        yield
    except AuthenticationError:
        raise errors.AuthenticationError("the cluster's head has another token than --token-file") from None


def main() -> None:
    plan, asked, deployed = Plan.load(sys.argv[1]), threading.Event(), list[str]()
    processes.adopt_orphans()
    watcher = threading.Thread(target=_follow_launcher, args=(plan.folder, asked, deployed), daemon=True)
    watcher.start()
    try:
        with notices.fatal_errors(), _token_errors():
            drain = _start(plan, deployed)
    except Exception:
        _withdraw(deployed)
        raise
    notices.announce("ready")
    asked.wait()
    drain()
    deployed.clear()  # Another server may take those names now.
    notices.announce("drained")
    watcher.join()


if __name__ == "__main__":
    main()
