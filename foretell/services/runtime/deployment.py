"""Puts a server's applications on Serve, and takes them off. The driver imports it once Ray is running."""

import logging
import time
from collections.abc import Collection

import ray
from ray import serve

from foretell.api import errors
from foretell.services.applications import EDGE, assemble
from foretell.services.config import ServerOptions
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
    logging_config = {"log_level": logging.WARNING, "enable_access_log": False}
    serve.start(proxy_location="Disabled", logging_config=logging_config)
    names = (*options.applications, EDGE)
    if taken := running(names):
        raise errors.UnavailableError(f"the cluster is running an application named {taken[0]} already")
    targets = [
        serve.RunTarget(assemble(options, name, plan.ip), name, None, logging_config) for name in names
    ]
    deployed += names if plan.cluster else ()
    try:
        *_, edge = serve.run_many(targets)
    except RuntimeError as error:
        raise errors.UnavailableError(_failure(names) or str(error)) from None
    edge.broadcast("find_replicas").results()


def _failure(names: Collection[str]) -> str | None:
    """A replica's notices go to its own node's launcher, so this gives the last line of Serve's account."""
    for name, application in serve.status().applications.items():
        for deployment in application.deployments.values():
            if name in names and deployment.status == "DEPLOY_FAILED":
                return f"{name} failed to start: {deployment.message.strip().splitlines()[-1]}"
    return None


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
