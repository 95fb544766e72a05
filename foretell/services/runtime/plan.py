"""What the launcher tells the driver. It goes in a file, since hot words can outgrow a command line."""

import json
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from foretell.services.config import LOOPBACK, Cluster, Node, ServerOptions


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`options` alone run on a private Ray. A `cluster` gets either those, or this machine as a `node`."""

    folder: str = ""
    ip: str = LOOPBACK
    """This machine's, as Ray knows it."""
    options: ServerOptions | None = None
    cluster: Cluster | None = None
    node: Node | None = None

    @property
    def ray_folder(self) -> str:
        """Ray sets mode 0777 on the folder that it is given, so it gets one inside the private `folder`."""
        return str(Path(self.folder, "ray"))

    def dump(self) -> str:
        return json.dumps(TypeAdapter(Plan).dump_python(self))  # `dump_json` would lose an infinite limit

    @staticmethod
    def load(text: str) -> "Plan":
        return TypeAdapter(Plan).validate_json(text)
