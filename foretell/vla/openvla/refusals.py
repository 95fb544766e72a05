"""Checkpoints that would give wrong actions, or none, if they were decoded as OpenVLA."""

from collections.abc import Iterable
from fnmatch import fnmatch

from foretell.api.errors import ModelError
from foretell.vla.openvla.source import Source

ADAPTER = "adapter_config.json"

_OFT_FILES = ("action_head*", "proprio_projector*", "noisy_action_projector*", "vision_backbone--*")
_OFT_ADAPTER = "lora_adapter"
_FLOW = {"pi0": "pi0", "pi05": "pi0.5", "smolvla": "SmolVLA", "groot": "GR00T"}


def refuse_oft(source: Source) -> None:
    """Its config.json is that of plain OpenVLA, so only the files tell."""
    files: Iterable[str] = source.files
    if source.folder is not None and (folder := source.folder.resolve()).name == _OFT_ADAPTER:
        files = [*files, *(path.name for path in folder.parent.iterdir())]
    for file in files:
        if any(fnmatch(file, pattern) for pattern in _OFT_FILES):
            raise ModelError(
                f"{source.name} is an OpenVLA-OFT checkpoint, since it comes with {file}. It computes a "
                "whole chunk in one pass, so it has no token loop to speed up"
            )


def refuse_others(source: Source) -> None:
    """Anything but a whole OpenVLA model."""
    refuse_oft(source)
    name, config = source.name, source.json("config.json")
    kind = str(config.get("model_type") or config.get("type"))
    if flow := "GR00T" if kind.lower().startswith("gr00t") else _FLOW.get(kind):
        raise ModelError(
            f"{name} is a {flow} policy. It makes actions by flow matching, "
            "so it has no token loop to speed up"
        )
    if "model_type" not in config and "type" in config:
        raise ModelError(
            f"{name} is a LeRobot policy of type {kind!r}; "
            "only policies that write one token for each value of an action, as OpenVLA does, are supported"
        )
    if kind != "openvla":
        raise ModelError(f"{name} has model_type {config.get('model_type')!r}; a policy's must be 'openvla'")
    for file in (ADAPTER, f"{_OFT_ADAPTER}/{ADAPTER}"):
        if file in source.files:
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
