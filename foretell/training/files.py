"""Where training finds its inputs and keeps its work, and writes that an interruption cannot spoil."""

import os
import random
from pathlib import Path

from foretell.api.errors import OptionError

_TEXT = {".csv", ".json", ".jsonl", ".md", ".srt", ".tsv", ".txt", ".vtt"}


def default_work_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "foretell", "training")


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise OptionError(f"cannot write {path}: {error.strerror}") from error


def find_inputs(folder: Path, what: str) -> list[Path]:
    """Every file at any depth but hidden ones and text, in a shuffled order that is always the same."""
    paths = sorted(
        path
        for path in folder.rglob("*")
        if path.is_file()
        and path.suffix.lower() not in _TEXT
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    if not paths:
        raise OptionError(f"{folder} holds no {what}")
    random.Random(0).shuffle(paths)
    return paths
