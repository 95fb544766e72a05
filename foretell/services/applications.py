"""Builds the Serve applications: for the launcher, and for a Serve configuration that names `build`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray
from ray import serve

from foretell.api.errors import OptionError
from foretell.services import access
from foretell.services.config import Application, ServerOptions
from foretell.services.config_file import read_config
from foretell.services.edge import application as edge
from foretell.services.runtime import replica

EDGE = "edge"


def assemble(options: ServerOptions, name: str, node_ip: str) -> serve.Application:
    """A single front door goes on the node at `node_ip`."""
    digests = access.read_digests(options.access)
    if name == EDGE:
        return edge.build(options, digests, node_ip)
    model, scaling, defaults = options.model_of(name), options.scaling_of(name), options.defaults_of(name)
    application = Application(
        name, model, scaling, options.limits, digests, defaults, (*options.applications,), options.observation
    )
    return replica.build(application, options.applications[name])


def build(args: Mapping[str, Any]) -> serve.Application:
    """`args` has `config`, a file on every node, and `name`."""
    if set(args) != {"config", "name"}:
        raise OptionError(f"an application's args are config and name, not {[*args]}")
    options, name = read_config(Path(args["config"])), args["name"]
    if name not in (*options.applications, EDGE):
        raise OptionError(f"{args['config']} has no table [{name}]")
    if not (options.grpc_port and options.http_port):
        raise OptionError(f"{args['config']} must give both ports, since nothing would report a free one")
    access.check(options)
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    head = next(node for node in nodes if node["Alive"] and "node:__internal_head__" in node["Resources"])
    return assemble(options, name, head["NodeManagerAddress"])
