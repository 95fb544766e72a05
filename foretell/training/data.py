"""Finding training inputs, and caching what a frozen model computes from them."""

import hashlib
import logging
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from safetensors.torch import load_file
from torch import Tensor

from foretell.api.errors import InputError, OptionError
from foretell.models.weights import save_tensors

logger = logging.getLogger(__name__)

T = TypeVar("T")
Tensors = dict[str, Tensor]

_TEXT_SUFFIXES = {".csv", ".json", ".jsonl", ".md", ".srt", ".tsv", ".txt", ".vtt"}
_PROGRESS_SECONDS = 30.0


def find_inputs(folder: Path, what: str) -> list[Path]:
    """Every file at any depth, except hidden and text files, in a shuffled order that is always the same."""
    paths = sorted(
        path
        for path in folder.rglob("*")
        if path.is_file()
        and path.suffix.lower() not in _TEXT_SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    if not paths:
        raise OptionError(f"{folder} holds no {what}")
    random.Random(0).shuffle(paths)
    return paths


def progress(items: Iterable[T], message: str) -> Iterator[T]:
    """Yield the items, and now and then log `message`, whose `%d` is the number that are done."""
    logged = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - logged > _PROGRESS_SECONDS:
            logger.info(message, done)
            logged = time.monotonic()


def digest(source: Path | str) -> str:
    """A hash of a file's content, or of a text."""
    if isinstance(source, str):
        return hashlib.sha256(source.encode()).hexdigest()[:32]
    try:
        with source.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror}") from error


def cache_path(folder: Path, source: Path | str) -> Path:
    """Where an input's features are cached. The folder's name must identify the recipe, version and model."""
    return folder / f"{digest(source)}.safetensors"


def cached(path: Path, compute: Callable[[], Tensors]) -> Tensors:
    if not path.exists():
        save_tensors(path, compute())
    return load_file(path)


def save_examples(path: Path, examples: Iterable[Tensors]) -> None:
    """Write all the examples that came from one input to one file."""
    tensors = {f"{i}.{name}": x for i, example in enumerate(examples) for name, x in example.items()}
    save_tensors(path, tensors)


def load_examples(path: Path) -> list[Tensors]:
    examples = group_by_prefix(load_file(path))
    return [examples[index] for index in sorted(examples, key=int)]


def group_by_prefix(tensors: Mapping[str, Tensor]) -> dict[str, Tensors]:
    """From {"a.b": x} to {"a": {"b": x}}."""
    groups = defaultdict[str, Tensors](dict)
    for key, tensor in tensors.items():
        prefix, _, name = key.partition(".")
        groups[prefix][name] = tensor
    return groups
