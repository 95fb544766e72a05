"""From a model's name to a policy."""

from pathlib import Path

from foretell.kernels import Backend
from foretell.models.weights import Weights
from foretell.vla.policy import Policy
from foretell.vla.small.policy import SmallPolicy
from foretell.vla.small.shape import KIND, SHIPPED

DEFAULT_MODEL = "metaworld"


def policy_file(name: str) -> Path | None:
    """The file of a shipped policy, or of one from `foretell train`."""
    path = SHIPPED.get(name) or Path(name).expanduser()
    return path if name in SHIPPED or path.is_file() or path.suffix == ".safetensors" else None


def load_policy(name: str, backend: Backend) -> Policy:
    if (path := policy_file(name)) is not None:
        return SmallPolicy(name, Weights.load(path, KIND), backend)
    from foretell.vla.openvla import load_openvla

    return load_openvla(name, backend)
