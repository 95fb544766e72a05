"""Transcribed recordings, and the frozen model's windows over them, as the label-context head's data."""

import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from foretell.api.errors import InputError, OptionError
from foretell.asr.ctc.alphabet import Alphabet
from foretell.asr.recordings import read_samples
from foretell.models.wav2vec2 import BlockEncoder, Window
from foretell.training.cache import Example, FeatureCache, pack

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 30.0


@dataclass(frozen=True)
class Row:
    labels: list[int]
    """Empty in a row of audio alone, which is for the adapters."""
    audio: Path | None
    """None in a row of text alone, which is for the language model."""


def read_manifest(folder: Path) -> dict[int, tuple[str, Path | None]]:
    """The text and the audio of each line, by its number. It needs no model, so it is checked first."""
    path = folder / "manifest.jsonl"
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise OptionError(
            f"cannot read {path} as UTF-8 lines of JSON with audio and text: {error}"
        ) from error
    entries = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            text = row.get("text", "").strip()
            audio = folder / row["audio"] if row.get("audio") is not None else None
        except (ValueError, TypeError, AttributeError) as error:
            raise OptionError(f"line {number} of {path} is not an object with text and audio") from error
        if audio is not None and not audio.is_file():
            raise OptionError(f"line {number} of {path} names {str(audio)!r}, which is not a file")
        if audio is None and "text" not in row:
            raise OptionError(f"line {number} of {path} has neither text nor audio")
        entries[number] = text, audio
    return entries


def encode_rows(manifest: Mapping[int, tuple[str, Path | None]], alphabet: Alphabet) -> list[Row]:
    """A line that the alphabet cannot spell is named in a warning and left out."""
    rows = []
    for number, (text, audio) in manifest.items():
        try:
            labels = alphabet.encode(text)
        except OptionError as error:
            logger.warning("Skipping line %d of manifest.jsonl: %s", number, error)
            continue
        if labels or audio:
            rows.append(Row(labels, audio))
    return rows


@dataclass(frozen=True)
class Heard:
    labels: list[int]
    stored: Example

    def windows(self) -> list[Window]:
        stored, lengths = self.stored, self.stored["lengths"].tolist()
        hidden = torch.split(stored["hidden"] * stored["hidden_scale"], lengths)
        columns = hidden, torch.split(stored["logits"], lengths), stored["sizes"].tolist()
        return [Window(*fields) for fields in zip(*columns, strict=True)]


@torch.no_grad()
def hear(encoder: Callable[[], BlockEncoder], rows: Sequence[Row], cache: FeatureCache) -> list[Heard]:
    """Stream each recording as a server would. One that cannot be read is named in a warning and left out."""
    heard, reported = [], time.monotonic()
    for done, row in enumerate(rows, 1):
        assert row.audio is not None
        path = cache.path(row.audio)
        try:
            if not path.exists():
                cache.write(path, _stream(encoder(), read_samples(row.audio)))
            heard.append(Heard(row.labels, cache.read(path)))
        except InputError as error:
            logger.warning("Skipping %r: %s", str(row.audio), error)
        if time.monotonic() - reported > _REPORT_SECONDS:
            logger.info("Heard %d of %d recordings", done, len(rows))
            reported = time.monotonic()
    return heard


def _stream(encoder: BlockEncoder, samples: np.ndarray) -> Example:
    if not (windows := [*iter(lambda: encoder.step(samples, ended=True), None)]):
        raise InputError("it is shorter than one frame")
    hidden, scale = pack(torch.cat([window.hidden for window in windows]))
    return {
        "hidden": hidden,
        "hidden_scale": scale,
        "logits": torch.cat([window.logits for window in windows]),
        "lengths": torch.tensor([len(window.logits) for window in windows]),
        "sizes": torch.tensor([window.size for window in windows]),
    }
