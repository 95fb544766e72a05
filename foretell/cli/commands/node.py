"""`foretell node`."""

from dataclasses import dataclass

from foretell.api.extras import require_server_extra
from foretell.api.schema import REQUIRED, option
from foretell.cli import terminal
from foretell.cli.command import Command
from foretell.cli.commands.serve import stop_signals
from foretell.services.config import Cluster, Node


@dataclass(frozen=True, kw_only=True)
class NodeCommand(Command):
    head: str = option(REQUIRED, "The head node's address.", flag="IP:PORT")
    token_file: str = option(REQUIRED, "The secret that the nodes share.", is_path=True)
    node: Node

    def run(self) -> int:
        require_server_extra("`foretell node`", "ray")
        from foretell.services.launcher import launch_node

        cluster = Cluster(head=self.head, token_file=self.token_file)
        with stop_signals() as (stop, force), launch_node(cluster, self.node, stop) as running:
            terminal.say(f"Ready: {'the head' if self.node.worker_ip is None else 'a worker'} of {self.head}")
            running.wait(stop)
            if not force.is_set():
                running.drain(force)
        return 0
