"""Where training finds its inputs and keeps its work."""

import random
from pathlib import Path

from foretell.api.errors import OptionError
from foretell.models.weights import cache_folder

_TEXT = {".csv", ".json", ".jsonl", ".md", ".srt", ".tsv", ".txt", ".vtt"}


def default_work_folder() -> Path:
    return cache_folder() / "training"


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
