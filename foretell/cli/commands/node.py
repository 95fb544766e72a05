"""`foretell node`."""

from dataclasses import dataclass

from foretell.api.extras import require_server_extra
from foretell.cli import terminal
from foretell.cli.command import Command
from foretell.cli.commands.serve import stop_signals
from foretell.services.config import Cluster, Node


@dataclass(frozen=True, kw_only=True)
class NodeCommand(Command):
    cluster: Cluster
    node: Node

    def run(self) -> int:
        require_server_extra("`foretell node`", "ray")
        from foretell.services.launcher import launch_node

        with stop_signals() as (stop, force), launch_node(self.cluster, self.node, stop) as running:
            terminal.say(f"Ready: {'a worker' if self.node.worker_ip else 'the head'} of {self.cluster.head}")
            running.wait(stop)
            if not force.is_set():
                running.drain(force)
        return 0
