"""Photographs with their objects' labels, the prompts, and the share of the objects that a text names."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

PROMPTS = {
    "description": "Describe this image in detail.",
    "list": "List every object in the image and say where each one is.",
    "reasoning": "Explain in detail where this was taken and what is likely to happen next.",
    "story": "Write a story of two paragraphs based on this image.",
}
"""None of them is among the drafter's training questions, but for the first."""

_OTHER_NAMES = {
    "person": "people man men woman women boy girl child children kid player individual adult baby lady "
    "skier surfer skateboarder rider pedestrian",
    "bicycle": "bike",
    "motorcycle": "motorbike scooter",
    "airplane": "plane aircraft jet",
    "car": "sedan suv taxi",
    "couch": "sofa",
    "cow": "cattle bull",
    "cup": "mug",
    "dining table": "table",
    "potted plant": "plant",
    "tv": "television monitor",
    "cell phone": "phone smartphone",
    "sports ball": "ball",
    "tennis racket": "racket racquet",
    "baseball bat": "bat",
    "baseball glove": "glove mitt",
    "handbag": "bag purse",
    "suitcase": "luggage",
    "refrigerator": "fridge",
    "oven": "stove",
    "wine glass": "glass",
    "fire hydrant": "hydrant",
    "knife": "knives",
    "skis": "ski",
    "donut": "doughnut",
}


@dataclass(frozen=True)
class Photo:
    path: Path
    objects: tuple[str, ...]

    def recall(self, text: str) -> tuple[int, int]:
        """The kinds of object that the text names, and those that there are."""
        names = ("|".join([kind, *_OTHER_NAMES.get(kind, "").split()]) for kind in self.objects)
        return sum(bool(re.search(rf"\b({name})(e?s)?\b", text.lower())) for name in names), len(self.objects)


def read_photos(folder: Path) -> list[Photo]:
    rows = map(json.loads, (folder / "manifest.jsonl").read_text(encoding="utf-8").splitlines())
    return [Photo(folder / row["image"], tuple(row.get("objects", ()))) for row in rows]


def spread(photos: Sequence[T], count: int | None) -> Sequence[T]:
    """So many, at even steps."""
    count = min(count or len(photos), len(photos))
    return [photos[number * len(photos) // count] for number in range(count)]
