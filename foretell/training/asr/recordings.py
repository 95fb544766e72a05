"""Recordings on disk, as training reads them."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from foretell.api.errors import InputError
from foretell.asr.segmenter import Segmenter, SegmenterConfig, Utterance
from foretell.media.source import open_audio

logger = logging.getLogger(__name__)


def read_samples(path: Path) -> np.ndarray:
    with open_audio(path) as audio:
        return np.frombuffer(b"".join(audio.chunks), dtype="<f4").copy()


def read_utterances(path: Path, config: SegmenterConfig) -> Iterator[Utterance]:
    """A file that cannot be read is named in a warning, and gives the speech before its fault."""
    segmenter = Segmenter(config)
    try:
        with open_audio(path) as audio:
            for chunk in audio.chunks:
                yield from segmenter.push(np.frombuffer(chunk, dtype="<f4"))
    except InputError as error:
        logger.warning("Skipping the rest of %r: %s", str(path), error)
    yield from segmenter.flush()
