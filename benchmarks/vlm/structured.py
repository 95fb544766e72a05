"""JSON under a schema: drafted against plain constrained decoding, which drafts not even forced tokens."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from benchmarks.vlm.runs import Run, acceptance, ask, speed, time_per_token
from foretell import DescribeOptions, Describer


class Attributes(BaseModel):
    main_subject: str = Field(description="What the photograph shows, in a few words")
    setting: Literal["indoors", "outdoors"]
    time_of_day: Literal["day", "night", "unknown"]
    has_people: bool
    has_animals: bool
    number_of_vehicles: int
    dominant_color: str


class Thing(BaseModel):
    name: str
    color: str
    position: Literal["left", "center", "right"]


class Objects(BaseModel):
    objects: list[Thing] = Field(min_length=1, max_length=6, description="The objects in the photograph")


class Caption(BaseModel):
    title: str = Field(description="A short title")
    description: str = Field(description="A description of the scene in two sentences")
    tags: list[str] = Field(max_length=6, description="Keywords for a search")


class Receipt(BaseModel):
    company: str = Field(description="The name of the shop or company")
    date: str = Field(description="The date of the purchase")
    address: str = Field(description="The full address of the shop")
    total: str = Field(description="The total amount paid")


def compare(describer: Describer, photos: Sequence[Path], receipts: Sequence[Path]) -> None:
    """With default settings. Each photograph gets the next of three schemas."""
    kinds = (Attributes, Objects, Caption)
    cases = [(kinds[n % len(kinds)], path, "Describe this image.") for n, path in enumerate(photos)]
    cases += [(Receipt, path, "Extract the fields from this receipt.") for path in receipts]
    runs: list[tuple[type[BaseModel], Run, Run]] = []
    for kind, path, prompt in cases:
        options = DescribeOptions(schema=kind)
        drafted, plain = (ask(describer, path, prompt, replace(options, draft=d)) for d in ("auto", "none"))
        runs.append((kind, drafted, plain))

    groups = {kind.__name__.lower(): [kind] for kind in kinds} | {"photographs": [*kinds]}
    for name, members in (groups | {"receipts": [Receipt], "all": [*kinds, Receipt]}).items():
        if chosen := [run for run in runs if run[0] in members]:
            _, drafted_runs, plain_runs = zip(*chosen, strict=True)
            valid = sum(_is_valid(kind, run.text) for kind, run, _ in chosen)
            same = sum(a.text == b.text for _, a, b in chosen)
            print(f"JSON, {name}: {len(chosen)} answers, {valid} valid, the same text in {same}")
            print(
                f"  plain: {time_per_token(plain_runs)}; drafted: {acceptance(drafted_runs)} tokens a pass,"
                f" {speed(drafted_runs, plain_runs)}"
            )


def _is_valid(kind: type[BaseModel], text: str) -> bool:
    try:
        kind.model_validate_json(text, strict=True)
    except ValidationError:
        return False
    return True
