"""Answers and pictures for the tests that stand in for a vision-language model."""

import io

import numpy as np
from PIL import Image

from foretell import Answer, Stats


def answer(text, **fields):
    stats = Stats(tokens=3, passes=2, decode_seconds=0.5, seconds=1)
    return Answer(
        text=text, finish="end", prompt_tokens=9, cached_tokens=0, encoded_tiles=1, stats=stats, **fields
    )


def noise(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def encoded(pixels, kind="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, **options)
    return file.getvalue()
