"""A checkpoint's files, from a folder or the Hugging Face hub. Only JSON and safetensors are ever read."""

import json
import math
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from huggingface_hub import hf_hub_download, snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

from foretell.api.errors import ModelError
from foretell.models.download import download_progress
from foretell.models.hub_cache import first_line, repair_cached_file
from foretell.models.tokenizer import Tokenizer

_INDEX = "model.safetensors.index.json"
_FILES = ["*.json", "merges.txt", "chat_template.jinja", "model.safetensors", "model-*-of-*.safetensors"]
_MAX_READ_VALUES = 1 << 16


class Checkpoint:
    def __init__(self, name: str, *, vocabulary: bool = True) -> None:
        """With `vocabulary`, a cached copy counts as complete only if it has a tokenizer's files."""
        self.name = name
        folder = Path(name).expanduser()
        self.from_hub = not folder.is_dir()
        self.folder = _fetch(name, vocabulary) if self.from_hub else folder
        self.config = self.json("config.json")
        self._readers: dict[str, Any] = {}

    def has(self, file: str) -> bool:
        return (self.folder / file).exists()

    def json(self, file: str) -> dict[str, Any]:
        return read_json(self.folder / file, self.name)

    def tokenizer(self, *, split_special_tokens: bool = False) -> Tokenizer:
        try:
            source = tokenizers.Tokenizer.from_file(str(self.folder / "tokenizer.json"))
            return Tokenizer(source, split_special_tokens=split_special_tokens)
        except Exception as error:  # the library raises nothing more specific
            raise ModelError(f"cannot read tokenizer.json of {self.name}: {error}") from error

    def names(self) -> list[str]:
        return list(self._shards)

    def weight_files(self) -> list[Path]:
        return [self.folder / file for file in sorted({*self._shards.values()})]

    def __contains__(self, key: str) -> bool:
        return key in self._shards

    def __getitem__(self, key: str) -> Tensor:
        """A tensor. A large one has its own memory mapping, which is freed with it."""
        if key not in self._shards:
            raise ModelError(f"{self.name} has no tensor named {key}")
        shard = self._shards[key]
        if shard not in self._readers:  # kept, since opening a file parses its whole header
            self._readers[shard] = self._open(shard, "pread")
        is_small = math.prod(self._readers[shard].get_slice(key).get_shape()) <= _MAX_READ_VALUES
        tensor: Tensor = (self._readers[shard] if is_small else self._open(shard)).get_tensor(key)
        return tensor

    @cached_property
    def _shards(self) -> dict[str, str]:
        if self.has(_INDEX):
            return dict(self.json(_INDEX)["weight_map"])
        with self._open("model.safetensors") as file:
            return dict.fromkeys(file.keys(), "model.safetensors")

    def _open(self, file: str, backend: str = "mmap") -> Any:
        try:
            return safe_open(self.folder / file, framework="pt", backend=backend)
        except FileNotFoundError as error:
            raise ModelError(f"{self.name} has no {file}; weights in other formats are not loaded") from error
        except (OSError, SafetensorError) as error:
            raise ModelError(f"cannot read {file} of {self.name}: {error}") from error


def read_json(path: Path, model: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path.name} of {model}: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path.name} of {model} is not a JSON object")
    return content


class InMemoryCheckpoint(Checkpoint):
    """A checkpoint made from a configuration and tensors. It has no files."""

    def __init__(
        self,
        name: str,
        config: dict[str, Any],
        names: Iterable[str],
        load: Callable[[str], Tensor],
        base: Checkpoint | None = None,
    ) -> None:
        """`load` makes a tensor when it is asked for, so that a large model is never held twice.

        If its tensors follow from `config` and those of a `base`, the weight cache can keep its layers.
        """
        self._base, self.from_hub = base, base is not None and base.from_hub
        self.name, self.config, self._load = name, config, load
        self._shards = dict.fromkeys(names, "")

    def has(self, file: str) -> bool:
        return False

    def weight_files(self) -> list[Path]:
        return self._base.weight_files() if self._base else []

    def __getitem__(self, key: str) -> Tensor:
        return self._load(key) if key in self else super().__getitem__(key)


def _fetch(name: str, vocabulary: bool) -> Path:
    folder = _snapshot(name, vocabulary)
    for path in sorted(folder.iterdir()):
        if any(path.match(pattern) for pattern in _FILES):
            repair_cached_file(name, folder, path.name)
    return folder


def _snapshot(name: str, vocabulary: bool) -> Path:
    """A complete cached copy if there is one, so that a start needs no network. Otherwise a download."""
    try:
        folder = Path(snapshot_download(name, allow_patterns=_FILES, local_files_only=True))
        if _is_complete(folder, vocabulary):
            return folder
    except (OSError, ValueError, KeyError):  # there is none, or its index is damaged
        pass
    try:
        # Every file is taken from the commit that supplied this one. Asked for the newest commit instead,
        # a mirror may name one that it does not hold.
        commit = Path(hf_hub_download(name, "config.json")).parent.name
        with download_progress(name) as bar:
            return Path(snapshot_download(name, revision=commit, allow_patterns=_FILES, tqdm_class=bar))
    except Exception as error:  # the hub's errors share no base class with those of its HTTP client
        reason = first_line(error)
        raise ModelError(f"{name!r} is not a folder, and the hub did not supply it: {reason}") from error


def _is_complete(folder: Path, vocabulary: bool) -> bool:
    weights = {"model.safetensors"}
    if (folder / _INDEX).exists():
        weights = set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values())
    has_vocabulary = any((folder / file).exists() for file in ("tokenizer.json", "vocab.json"))
    return (has_vocabulary or not vocabulary) and all(
        (folder / file).exists() for file in {"config.json", *weights}
    )
