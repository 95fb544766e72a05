"""A checkpoint's list of files, and single files of it, without downloading its weights."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download

from foretell.api.errors import ModelError
from foretell.models.checkpoint import read_json
from foretell.models.hub_cache import first_line, repair_cached_file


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
