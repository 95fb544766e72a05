"""Reads a robot's demonstrations into columns of tensors. Each row is one step of an episode."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from foretell.api.control import MAX_CAMERAS
from foretell.api.errors import InputError
from foretell.media.demonstrations import Demonstrations, Moment
from foretell.media.lerobot import LeRobotDataset
from foretell.training.data import Tensors, progress

Preprocess = Callable[[Sequence[Image]], np.ndarray]
"""From one step's pictures, in the order of the cameras, to what is cached. Its name keys the cache."""


def read_columns(source: Demonstrations, horizon: int, preprocess: Preprocess) -> Tensors:
    """An episode that cannot be read is left out whole.

    The column `names` is JSON: the cameras, the instructions, and each such episode with its reason.
    """
    rows, cameras, skipped = list[dict[str, Any]](), list[str](), list[tuple[int, str]]()
    episodes: Iterable[tuple[int, Iterator[Moment]]] = [(0, progress(source.moments(), "Read %d frames"))]
    if isinstance(source, LeRobotDataset):
        if not 1 <= (count := len(source.cameras)) <= MAX_CAMERAS:
            raise InputError(f"a policy needs 1 to {MAX_CAMERAS} cameras, and the data has {count}")
        episodes = progress(source.episodes(), "Read %d episodes")
    for number, moments in episodes:
        start, last = len(rows), None
        try:
            for moment in moments:
                cameras = cameras or list(moment.images)
                pixels = preprocess([moment.images[camera] for camera in cameras])
                rows.append({"pixels": pixels, **_row(moment, last, horizon)})
                last = moment
        except InputError as error:
            del rows[start:]
            skipped.append((number, str(error)))
    if not rows:
        raise InputError("no episode can be read; episode {}: {}".format(*skipped[0]))
    columns, instructions = defaultdict[str, list[Any]](list), dict[str, int]()
    for row in rows:
        row["instructions"] = instructions.setdefault(row["instructions"], len(instructions))
        for name, value in row.items():
            columns[name].append(value)
    names = np.frombuffer(json.dumps([cameras, list(instructions), skipped]).encode(), np.uint8)
    return {name: torch.from_numpy(np.array(values)) for name, values in {**columns, "names": names}.items()}


def _row(moment: Moment, last: Moment | None, horizon: int) -> dict[str, Any]:
    """`last` is the moment before. The largest step is that of all actions since then, and of the chunk."""
    actions = moment.actions[:horizon].astype(np.float64)
    before = moment.actions_since(last)
    return {
        "instructions": moment.instruction,
        "states": moment.state.astype(np.float64),
        "actions": actions.take(np.arange(horizon), 0, mode="clip"),  # an episode's last action fills it up
        "lengths": len(actions),
        "previous": before[-1] if len(before) else np.full(actions.shape[1], np.nan),
        "max_steps": np.abs(np.diff(np.concatenate([before, actions]), axis=0)).max(0, initial=0),
        "episodes": moment.episode,
        "steps": moment.step,
    }
