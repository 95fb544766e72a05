"""Recordings on disk, as training reads them."""

import logging
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from foretell.api.errors import InputError, OptionError
from foretell.asr.segmenter import Policy, Segmenter, Utterance
from foretell.media.source import open_audio

logger = logging.getLogger(__name__)

_NOT_AUDIO = {".csv", ".json", ".jsonl", ".md", ".srt", ".tsv", ".txt", ".vtt"}


def find_recordings(folder: Path) -> list[Path]:
    """Every file at any depth but hidden ones and text, in a shuffled order that is always the same."""
    paths = sorted(
        path
        for path in folder.rglob("*")
        if path.is_file()
        and path.suffix.lower() not in _NOT_AUDIO
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    if not paths:
        raise OptionError(f"{folder} holds no recordings")
    random.Random(0).shuffle(paths)
    return paths


def read_samples(path: Path) -> np.ndarray:
    with open_audio(path) as audio:
        return np.frombuffer(b"".join(audio.chunks), dtype="<f4").copy()


def read_utterances(path: Path, policy: Policy) -> Iterator[Utterance]:
    """A file that cannot be read is named in a warning, and gives the speech before its fault."""
    segmenter = Segmenter(policy)
    try:
        with open_audio(path) as audio:
            for chunk in audio.chunks:
                yield from segmenter.push(np.frombuffer(chunk, dtype="<f4"))
    except InputError as error:
        logger.warning("Skipping the rest of %r: %s", str(path), error)
    yield from segmenter.flush()
