"""Puts a server's applications on Serve, and takes them off. The driver imports it once Ray is running."""

import logging
import re
import time
from collections.abc import Collection

import ray
from ray import serve

from foretell.api import errors
from foretell.services.applications import EDGE, assemble
from foretell.services.config import LOOPBACK, ServerOptions
from foretell.services.runtime import patches
from foretell.services.runtime.plan import Plan

_POLL_SECONDS = 0.1


def deploy(plan: Plan, options: ServerOptions, deployed: list[str]) -> None:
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
    if taken := running(names):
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
    for name, application in serve.status().applications.items():
        for deployment in application.deployments.values():
            if name in names and deployment.status == "DEPLOY_FAILED":
                if found := re.findall(
                    r"^foretell\.api\.errors\.(\w+): (.*)", deployment.message, re.MULTILINE
                ):
                    raise getattr(errors, found[-1][0], errors.ForetellError)(found[-1][1])
                cause = deployment.message.strip().rpartition("\n")[2]
                raise errors.UnavailableError(f"{name} failed to start: {cause}")


def running(names: Collection[str]) -> list[str]:
    found = serve.status().applications
    return [name for name in names if name in found and found[name].status != "DELETING"]


def withdraw(names: Collection[str]) -> None:
    """Serve drains these applications, and removes them, in its own time."""
    # Serve does not answer a deletion, and one that is still on its way is lost when this process ends.
    while names := running(names):
        for name in names:
            serve.delete(name, _blocking=False)
        time.sleep(_POLL_SECONDS)


def drain(options: ServerOptions | None) -> None:
    """The front door goes last, so that it delivers the finals."""
    present = serve.status().applications.keys()
    for names in ({*(present if options is None else options.applications)} - {EDGE}, present & {EDGE}):
        withdraw(names)
        while names & serve.status().applications.keys():
            time.sleep(_POLL_SECONDS)
