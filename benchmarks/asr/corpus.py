"""Recordings with transcripts, and error rates over them."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jiwer
import numpy as np
from whisper.normalizers import BasicTextNormalizer, EnglishTextNormalizer

from foretell.api.events import UNSPACED_LANGUAGES
from foretell.media.source import read_samples


@dataclass(frozen=True)
class Clip:
    path: Path
    text: str
    language: str
    seconds: float

    def samples(self) -> np.ndarray:
        return read_samples(self.path)


def read_clips(folder: Path, limit: int | None = None, language: str | None = None) -> list[Clip]:
    """The clips of a `manifest.jsonl`, or a seeded sample of them in the same order."""
    rows = [json.loads(line) for line in (folder / "manifest.jsonl").read_text().splitlines()]
    rows = [row for row in rows if language in (None, row.get("language", "en"))]
    if limit is not None and limit < len(rows):
        rows = [rows[i] for i in sorted(random.Random(0).sample(range(len(rows)), limit))]
    return [Clip(folder / r["audio"], r["text"], r.get("language", "en"), r["seconds"]) for r in rows]


@cache
def _normalizer(english: bool) -> BasicTextNormalizer | EnglishTextNormalizer:
    return EnglishTextNormalizer() if english else BasicTextNormalizer()


def normalize(text: str, language: str = "en") -> str:
    return _normalizer(language == "en")(text)


def count_errors(reference: str, hypothesis: str, language: str = "en") -> tuple[int, int]:
    """Errors and reference length after Whisper's normalizer: words, or unspaced characters."""
    texts = [normalize(text, language) for text in (reference, hypothesis)]
    if language in UNSPACED_LANGUAGES:
        texts = [" ".join("".join(text.split())) for text in texts]
    result = jiwer.process_words(*texts)
    return result.substitutions + result.deletions + result.insertions, len(result.references[0])


def error_rate(clips: Sequence[Clip], texts: Sequence[str]) -> float:
    """Percent, pooled over the clips."""
    counts = [count_errors(c.text, text, c.language) for c, text in zip(clips, texts, strict=True)]
    return 100 * sum(errors for errors, _ in counts) / sum(length for _, length in counts)
