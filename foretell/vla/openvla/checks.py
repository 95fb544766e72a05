"""The checks that refuse a checkpoint before its weights are downloaded."""

from fnmatch import fnmatch

from foretell.api.errors import ModelError
from foretell.models.repository import Repository

ADAPTER_CONFIG = "adapter_config.json"

_OFT_FILES = ("action_head*", "proprio_projector*", "noisy_action_projector*", "vision_backbone--*")
_OFT_ADAPTER = "lora_adapter"
_FLOW_MATCHING = {"pi0": "pi0", "pi05": "pi0.5", "smolvla": "SmolVLA", "groot": "GR00T"}


def check_not_oft(repository: Repository) -> None:
    """OpenVLA-OFT has the config.json of plain OpenVLA, so only its other files tell."""
    files = repository.files
    if repository.folder is not None and (folder := repository.folder.resolve()).name == _OFT_ADAPTER:
        files = [*files, *(path.name for path in folder.parent.iterdir())]
    for file in files:
        if any(fnmatch(file, pattern) for pattern in _OFT_FILES):
            raise ModelError(
                f"{repository.name} is an OpenVLA-OFT checkpoint, since it comes with {file}. It computes a "
                "whole chunk in one pass, so it has no token loop to speed up"
            )


def check_openvla(repository: Repository) -> None:
    """Refuse anything but a whole OpenVLA model, since it would give wrong actions or none."""
    check_not_oft(repository)
    name, config = repository.name, repository.json("config.json")
    kind = str(config.get("model_type") or config.get("type"))
    if flow := "GR00T" if kind.lower().startswith("gr00t") else _FLOW_MATCHING.get(kind):
        raise ModelError(
            f"{name} is a {flow} policy. It makes actions by flow matching, "
            "so it has no token loop to speed up"
        )
    if "model_type" not in config and "type" in config:
        raise ModelError(
            f"{name} is a LeRobot policy of type {kind!r}; "
            "of LeRobot's policies, only VLA-0-Smol is supported"
        )
    if kind != "openvla":
        raise ModelError(f"{name} has model_type {config.get('model_type')!r}; a policy's must be 'openvla'")
    for file in (ADAPTER_CONFIG, f"{_OFT_ADAPTER}/{ADAPTER_CONFIG}"):
        if file in repository.files:
            raise ModelError(
                f"{name} holds both a whole model and {file}, and nothing says whether the adapter is "
                "merged already; move one of them to a folder of its own"
            )
    if "quantization_config" in config:
        raise ModelError(f"{name} is quantised; use the checkpoint that it was made from")
    if "vicuna" in str(config.get("llm_backbone_id")):
        raise ModelError(f"{name} is built on Vicuna, as OpenVLA v01 is, whose prompt is not supported")
    if config.get("n_action_bins", 256) != 256:
        raise ModelError(f"{name} has n_action_bins {config['n_action_bins']!r}; only 256 is supported")
