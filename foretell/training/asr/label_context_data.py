"""The label-context head's training data: a manifest, and the frozen model's windows over its recordings."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from foretell.api.errors import InputError, OptionError
from foretell.asr.ctc.tokenizer import CtcTokenizer
from foretell.media.source import read_samples
from foretell.models.wav2vec2 import BlockEncoder, Window
from foretell.models.weights import quantize_rows
from foretell.training.data import Tensors, cache_path, cached, progress

logger = logging.getLogger(__name__)


class Row(NamedTuple):
    labels: list[int]
    """Empty in a row of audio alone, which trains the adapters."""
    audio: Path | None
    """None in a row of text alone, which trains the language model."""


def read_manifest(folder: Path) -> list[tuple[int, str, Path | None]]:
    """Each line's number, text and audio. This needs no model, so a bad manifest is refused at once."""
    path, entries = folder / "manifest.jsonl", []
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise OptionError(
            f"cannot read {path} as UTF-8 lines of JSON with audio and text: {error}"
        ) from error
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
        entries.append((number, text, audio))
    return entries


def tokenize_rows(manifest: Sequence[tuple[int, str, Path | None]], tokenizer: CtcTokenizer) -> Iterator[Row]:
    for number, text, audio in manifest:
        try:
            if (labels := tokenizer.encode(text)) or audio:
                yield Row(labels, audio)
        except OptionError as error:
            logger.warning("Skipping line %d of manifest.jsonl: %s", number, error)


class TrainingExample(NamedTuple):
    labels: list[int]
    features: Tensors

    def windows(self) -> list[Window]:
        features, lengths = self.features, self.features["lengths"].tolist()
        hidden = torch.split(features["hidden"] * features["hidden_scale"], lengths)
        columns = hidden, torch.split(features["logits"], lengths), features["sizes"].tolist()
        return [Window(*fields) for fields in zip(*columns, strict=True)]


def encode_recordings(
    new_encoder: Callable[[], BlockEncoder], rows: Sequence[Row], cache: Path
) -> Iterator[TrainingExample]:
    """Stream each recording through the encoder, as a server would."""
    for labels, audio in progress(rows, f"Encoded %d of {len(rows)} recordings"):
        assert audio is not None
        path = cache_path(cache, audio)
        try:
            yield TrainingExample(labels, cached(path, partial(_encode, new_encoder(), audio)))
        except InputError as error:
            logger.warning("Skipping %r: %s", str(audio), error)


@torch.no_grad()
def _encode(encoder: BlockEncoder, audio: Path) -> Tensors:
    samples = read_samples(audio)
    if not (windows := [*iter(lambda: encoder.step(samples, ended=True), None)]):
        raise InputError("it is shorter than one frame")
    hidden, scale = quantize_rows(torch.cat([window.hidden for window in windows]))
    return {
        "hidden": hidden,
        "hidden_scale": scale,
        "logits": torch.cat([window.logits for window in windows]),
        "lengths": torch.tensor([len(window.logits) for window in windows]),
        "sizes": torch.tensor([window.size for window in windows]),
    }
