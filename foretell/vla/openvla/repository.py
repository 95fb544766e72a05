"""A checkpoint's small files, and the checks that refuse it before its weights are downloaded."""

from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download

from foretell.api.errors import ModelError
from foretell.models.checkpoint import read_json
from foretell.models.hub_cache import first_line, repair_cached_file

ADAPTER_CONFIG = "adapter_config.json"

_OFT_FILES = ("action_head*", "proprio_projector*", "noisy_action_projector*", "vision_backbone--*")
_OFT_ADAPTER = "lora_adapter"
_FLOW_MATCHING = {"pi0": "pi0", "pi05": "pi0.5", "smolvla": "SmolVLA", "groot": "GR00T"}


class Repository:
    """A folder, or a hub repository whose files are downloaded one at a time."""

    def __init__(self, name: str) -> None:
        self.name = name
        folder = Path(name).expanduser()
        self.folder = folder if folder.is_dir() else None
        self.files = _list_hub(name) if self.folder is None else _list_folder(folder)
        """All of them, including those that are never downloaded."""

    def path(self, file: str) -> Path:
        if file not in self.files:
            raise ModelError(f"{self.name} has no {file}")
        if self.folder is not None:
            return self.folder / file
        path = self._download(file)
        repair_cached_file(self.name, path.parents[file.count("/")], file)
        return path

    def _download(self, file: str) -> Path:
        with suppress(OSError):
            return Path(hf_hub_download(self.name, file, local_files_only=True))
        try:
            return Path(hf_hub_download(self.name, file))
        except Exception as error:  # the hub's errors share no base class with those of its HTTP client
            raise ModelError(f"the hub did not supply {file} of {self.name}: {first_line(error)}") from error

    def json(self, file: str) -> dict[str, Any]:
        return read_json(self.path(file), self.name)


def _list_folder(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in [*folder.glob("*"), *folder.glob("*/*")])


def _list_hub(name: str) -> list[str]:
    """The listing that an earlier download cached, if there is one, so that a start needs no network."""
    with suppress(Exception):  # there is none, or the client is too old to keep one
        return [file.path for file in huggingface_hub.get_cached_repo_tree(name)]
    try:
        return list_repo_files(name)
    except Exception as error:
        with suppress(OSError, ValueError):  # offline, with a cache that an older client wrote
            return _list_folder(Path(snapshot_download(name, local_files_only=True)))
        reason = first_line(error)
        raise ModelError(f"{name!r} is not a folder, and the hub did not supply it: {reason}") from error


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
