"""A robot's demonstrations as arrays, cached on disk, for any policy. Each row is one step of an episode."""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from foretell.api.control import MAX_CAMERAS
from foretell.api.errors import InputError, OptionError
from foretell.api.extras import require_extra
from foretell.media.demonstrations import Demonstrations, Moment
from foretell.media.lerobot import LeRobotDataset
from foretell.training.data import Tensors, cached, digest, progress
from foretell.training.run import Result, Run
from foretell.training.vla.profile import find_absolute, looks_absolute, measure_profile
from foretell.vla.policy import BINS, ActionSpace
from foretell.vla.profile import Feedback

logger = logging.getLogger(__name__)

EXPERT_EPISODES = 200  # for each task
HORIZON = 8  # the default, and the most that the experts record

_MAX_FRAMES = 50_000  # a longer dataset is subsampled at even steps
_OUTLIERS = 0.001  # the share of an action dimension's values that lies beyond each end of its bins
# One episode in 10 is held out. Beyond 300 episodes, it is about 30 of them, and at least one in 40.
_HOLD_OUT_EVERY, _HELD_OUT_EPISODES = (10, 40), 30
_MAX_HELD_OUT_VALUES = 32_768  # in the chunks that are measured, which are taken at even steps

Preprocess = Callable[[Sequence[Image]], np.ndarray]
"""From one step's pictures, in the order of the cameras, to what is cached. Its name keys the cache."""


class Dataset:
    def __init__(self, run: Run, horizon: int, preprocess: Preprocess) -> None:
        source = _open_demonstrations(run, horizon)
        self.identity = f"{source.identity}-{horizon}-{preprocess.__qualname__}"
        path = run.work / f"moments-2-{digest(self.identity)[:16]}.safetensors"
        columns = cached(path, lambda: _read_columns(source, horizon, preprocess))
        self._source, self._kind = source, run.actions
        self.cameras: list[str]
        self.instructions: list[str]
        """Each wording once, as it was recorded."""
        self.cameras, self.instructions, skipped = json.loads(columns["names"].numpy().tobytes())
        self.pixels, self.instruction_ids = columns["pixels"], columns["instructions"]
        self.states, self.actions = columns["states"].numpy(), columns["actions"].numpy()
        """[rows, state size], and [rows, horizon, size]: the chunk that followed."""
        self._columns = {name: column.numpy() for name, column in columns.items()}

        for number, reason in skipped:
            logger.warning("Left out episode %d: %s", number, reason)
        self._skipped = [number for number, _ in skipped]
        numbers, episodes = torch.unique(columns["episodes"], return_inverse=True)
        if len(numbers) < 2:
            raise OptionError(f"training needs two episodes, and has one from {run.data}")
        held_out = episodes % int(np.clip(len(numbers) // _HELD_OUT_EPISODES, *_HOLD_OUT_EVERY)) == 1
        self.val_rows, self.train_rows = (mask.nonzero().flatten().tolist() for mask in (held_out, ~held_out))
        self.val_rows = self.val_rows[
            :: math.ceil(len(self.val_rows) * self.actions[0].size / _MAX_HELD_OUT_VALUES)
        ]

    def action_settings(self) -> dict[str, Any]:
        """The arguments of `ActionSpace.from_settings` for a new policy, to be stored in its file."""
        columns, source = self._columns, self._source
        absolute = self._absolute(max_step := columns["max_steps"].max(0))
        profile = measure_profile(
            self.states, self.actions, columns["previous"], max_step, absolute, source.state_names
        )
        offsets = self.actions - profile.position(self.states)[:, None]
        low, high = np.quantile(offsets, [_OUTLIERS, 1 - _OUTLIERS], axis=(0, 1))
        low, high = np.where(profile.is_absolute, [low.clip(max=0), high.clip(min=0)], [low, high]).tolist()
        return {"low": low, "high": high, "grippers": list(source.grippers), "profile": asdict(profile)}

    def tokenize(self, space: ActionSpace) -> tuple[Tensor, Tensor]:
        """Two tensors of [rows, horizon * size]: each row's chunk, and the first guess at it.

        As in a control stream, the guess is the previous row's chunk, shifted to this step.
        """
        steps, episodes, horizon = self._columns["steps"], self._columns["episodes"], self.actions.shape[1]
        origins = space.origin(self.states)[:, None]
        shifted = ((steps - np.roll(steps, 1))[:, None] + np.arange(horizon)).clip(0, horizon - 1)
        previous = np.take_along_axis(np.roll(self.actions, 1, 0), shifted[..., None], 1)
        tokens, guess = (
            torch.from_numpy(space.encode(a, origins)).flatten(1) for a in (self.actions, previous)
        )
        guess[episodes != np.roll(episodes, 1)] = BINS // 2  # an episode's first step
        return tokens, guess

    def error(self, space: ActionSpace, rows: list[int], tokens: Tensor) -> float:
        """The mean error of these rows' predicted tokens, as a share of each value's range.

        It has no units, so it chooses the best weights.
        """
        widths = np.ptp(self.actions, axis=(0, 1))
        return float(
            np.mean(self._errors(rows, self._decode(space, rows, tokens)) / np.where(widths, widths, 1))
        )

    def report(self, space: ActionSpace, rows: list[int], tokens: Tensor) -> Result:
        """The errors of these rows' predicted tokens, beside those of repeating the last recorded action."""
        previous = self._columns["previous"][rows]
        result: Result = {"held_out_moments": len(rows), "error": round(self.error(space, rows, tokens), 4)}
        if (known := ~np.isnan(previous[:, 0])).any():
            compared = np.array(rows)[known].tolist()
            guesses = self._decode(space, rows, tokens)[known], previous[known, None]
            own, baseline = (float(self._errors(compared, guess).mean()) for guess in guesses)
            result |= {"chunk_error": float(f"{own:.4g}"), "baseline_chunk_error": float(f"{baseline:.4g}")}
            result["chunk_ratio"] = round(own / baseline, 3) if baseline else None
        if isinstance(self._source, LeRobotDataset):
            result["held_out_episodes"] = np.unique(self._columns["episodes"][self.val_rows]).tolist()
            result["skipped_episodes"] = self._skipped
        return result

    def _decode(self, space: ActionSpace, rows: list[int], tokens: Tensor) -> np.ndarray:
        offsets = space.decode(tokens.cpu().numpy()).reshape(len(rows), -1, space.size)
        return np.asarray(offsets + space.origin(self.states[rows])[:, None])

    def _errors(self, rows: list[int], chunks: np.ndarray) -> np.ndarray:
        """[size]: the mean absolute errors, over the steps before each episode's end."""
        recorded = np.arange(self.actions.shape[1]) < self._columns["lengths"][rows, None]
        return np.asarray(np.abs(chunks - self.actions[rows])[recorded].mean(0))

    def _absolute(self, max_step: np.ndarray) -> list[Feedback | None]:
        """Decide which values are absolute targets, and tell the user."""
        names, state_names = self._source.action_names, self._source.state_names
        if self._kind == "relative":
            return [None] * len(names)
        absolute = find_absolute(self.states, self.actions[:, 0])
        pairs = [
            f"{name} by {state_names[found.i] if state_names else f'state[{found.i}]'}"
            for name, found in zip(names, absolute, strict=True)
            if found is not None
        ]
        others = [d for d, found in enumerate(absolute) if found is None]
        joints = [d for d in others if d not in self._source.grippers]
        listed = ", ".join(names[d] for d in joints)
        if self._kind == "absolute" and joints:
            raise OptionError(f"--actions is absolute, but no value of the state follows {listed}")
        if self._kind == "auto" and looks_absolute(self.actions[:, 0], max_step)[joints].any():
            raise OptionError(
                f"the actions look like absolute targets, but no value of the state follows {listed}, so"
                " nothing would limit the robot's first move. Record their measured values in the state, or"
                " give --actions unmeasured if they are not targets or the robot limits its own moves"
            )
        if pairs:
            logger.info("These actions are absolute targets, which the state measures: %s", ", ".join(pairs))
        if others:
            logger.info(
                "No value of the state follows %s. If one is an absolute target, its first move has no limit",
                ", ".join(names[d] for d in others),
            )
        return absolute


def _open_demonstrations(run: Run, horizon: int) -> Demonstrations:
    if run.data is not None:
        every = math.ceil(LeRobotDataset(run.data, episodes=run.episodes).frames / _MAX_FRAMES)
        return LeRobotDataset(run.data, every, run.episodes)
    if run.episodes is not None or horizon > HORIZON:
        raise OptionError(f"--episodes, and a horizon above {HORIZON}, need a dataset: give --data")
    require_extra("sim", "training without --data", "metaworld")
    from foretell.sim.experts import Experts

    return Experts(EXPERT_EPISODES)


def _read_columns(source: Demonstrations, horizon: int, preprocess: Preprocess) -> Tensors:
    """An episode that cannot be read is left out whole."""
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
