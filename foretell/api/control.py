"""Robot control: its options, what a robot sends, and the chunks of actions that come back."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal

from foretell.api.errors import InputError, OptionError, check_text
from foretell.api.events import Stats
from foretell.api.options import MAX_PROMPT_CHARACTERS
from foretell.api.schema import RequestOptions, option
from foretell.api.vision import Picture

MAX_CAMERAS, MAX_VALUES, MAX_HORIZON = 8, 256, 64

Status = Literal["complete", "partial", "replaced", "expired", "refused", "lost"]
Action = tuple[float, ...]

_PER_DIMENSION = {"ge": 0, "max_items": MAX_VALUES, "commas": True, "metavar": "X,..."}
_LIMIT = {**_PER_DIMENSION, "le": math.inf, "is_limit": True}


@dataclass(frozen=True, kw_only=True)
class ControlOptions(RequestOptions):
    """How to turn observations into actions. A tuple of one value stands for every dimension."""

    draft: Literal["auto", "none", "jacobi", "repeat"] = option(
        "auto", "`auto` is `jacobi`, or for VLA-0 the previous chunk. Drafts change speed, not actions."
    )
    horizon: int | None = option(None, "Actions in a chunk.", unset="the policy's", ge=1, le=MAX_HORIZON)
    norm_key: str | None = option(
        None, "Which of a checkpoint's action statistics to use.", unset="the only one", metavar="NAME"
    )
    crop: float = option(1.0, "The share of each picture's area to keep, around its centre.", ge=0.01, le=1)
    gripper_values: tuple[float, ...] = option(
        (),
        "What to send for a gripper in the lower half of its range, and in the upper.",
        unset="its own value",
        ge=-(10**9),
        le=10**9,
        metavar="LOW,HIGH",
        commas=True,
    )
    max_action: tuple[float, ...] = option((), "The largest size of each value but a gripper's.", **_LIMIT)
    max_change: tuple[float, ...] = option(
        (), "The most that each value but a gripper's may change in a step.", **_LIMIT
    )
    step_margin: float = option(
        1.25,
        "A step may be this many times the largest in the policy's training data. `inf` lifts the limit.",
        gt=0,
        le=math.inf,
    )
    state_margin: float = option(
        0.5,
        "A state is refused if it is outside the training data's range by more than this share of the range.",
        gt=0,
        le=math.inf,
    )
    early_exit: int = option(
        0, "Stop Jacobi iteration after this many passes. Above 0 is lossy.", ge=0, le=1024
    )
    tolerance: tuple[int, ...] = option(
        (), "The bins by which a drafted value may be off. Above 0 is lossy.", le=255, **_PER_DIMENSION
    )
    keep_visual: float = option(
        1.0, "The share of the visual tokens to read. Under 1 is lossy.", ge=0.01, le=1
    )
    max_reuses: int = option(
        0, "Replies in a row that may carry a steady motion on. Above 0 is lossy.", ge=0, le=16
    )
    reuse_change: float = option(
        0.25,
        "There is no reuse if some small area of a picture has changed by more, where black to white is 1.",
        ge=0,
        le=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.gripper_values) not in (0, 2):
            raise OptionError(f"gripper_values must be two numbers, not {self.gripper_values}")
        if self.early_exit and self.draft not in ("auto", "jacobi"):
            raise OptionError(f"early_exit needs Jacobi iteration, not draft {self.draft!r}")
        if any(self.tolerance) and self.draft == "none":
            raise OptionError("tolerance needs a draft, not draft 'none'")


@dataclass(frozen=True, eq=False)
class Observation:
    """What the robot senses at one step. Arrays are copied, so the caller may write into them again."""

    images: Mapping[str, Picture]
    """Each camera's picture, by the camera's name."""
    instruction: str
    state: Sequence[float] = ()
    """Its proprioceptive state, such as joint positions."""
    episode: int = field(default=0, kw_only=True)
    step: int = field(default=0, kw_only=True)
    deadline: float | None = field(default=None, kw_only=True)
    """Seconds from its arrival at the policy."""
    scheduled: Sequence[Sequence[float]] = field(default=(), kw_only=True)
    """Actions from `step` on that will be carried out whatever the reply. The chunk starts with them."""
    dry_steps: int = field(default=0, kw_only=True)
    """How often in this episode the robot has had no action, since its first. Only the web page uses it."""

    def __post_init__(self) -> None:
        if not isinstance(self.images, Mapping) or not all(isinstance(name, str) for name in self.images):
            raise InputError("images must map each camera's name to its picture")
        if not 1 <= len(self.images) <= MAX_CAMERAS:
            raise InputError(f"images must have 1 to {MAX_CAMERAS} cameras, not {len(self.images)}")
        object.__setattr__(self, "images", {name: _copy(picture) for name, picture in self.images.items()})
        check_text("instruction", self.instruction, MAX_PROMPT_CHARACTERS)
        object.__setattr__(self, "state", tuple(_finite_array("state", self.state, (MAX_VALUES,))))
        rows = _finite_array("scheduled", self.scheduled, (MAX_HORIZON, MAX_VALUES))
        object.__setattr__(self, "scheduled", tuple(map(tuple, rows)))
        for name in ("episode", "step", "dry_steps"):
            value = getattr(self, name)
            if not isinstance(value, Integral) or not 0 <= int(value) < 2**63:
                raise InputError(f"{name} must be a whole number from 0, not {value!r}")
            object.__setattr__(self, name, int(value))
        if self.deadline is not None and not (isinstance(self.deadline, int | float) and self.deadline > 0):
            raise InputError(f"deadline must be a positive number of seconds, not {self.deadline!r}")


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """The one reply to an observation."""

    episode: int
    step: int
    status: Status
    """`partial`: the deadline cut it short. The following have no actions. `replaced`: a newer observation
    came before this one was started. `expired`: the deadline came before any new action. `refused`: see
    `error`. `lost`: the client had no connection to a server."""
    actions: tuple[Action, ...] = ()
    """Action `i` is for `step + i`."""
    forced: int = 0
    """How many of the first actions are the scheduled ones."""
    confirmed: int = 0
    """How many of the first actions were forced or verified. Only early exit and reuse leave any out."""
    grippers: tuple[int, ...] = ()
    """The dimensions that must never be averaged."""
    max_change: tuple[float, ...] = ()
    """The limit on each value's step, for a client that joins or blends chunks. Empty if there is none."""
    error: str = ""
    stats: Stats = field(default_factory=Stats)


def check_observation(observation: object) -> None:
    if not isinstance(observation, Observation):
        raise InputError(f"a policy takes an Observation, not {type(observation).__name__}")


def _copy(picture: Picture) -> Picture:
    import numpy as np  # here, so that `import foretell` stays quick

    if isinstance(picture, bytearray | memoryview):
        return bytes(picture)
    return picture.copy() if isinstance(picture, np.ndarray) else picture


def _finite_array(name: str, values: object, limits: tuple[int, ...]) -> list[Any]:
    import numpy as np

    shape = "a list of numbers" if len(limits) == 1 else "a list of actions of one size"
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name} must be {shape}") from error
    if array.shape == (0,):
        return []
    if array.ndim != len(limits) or any(
        size > limit for size, limit in zip(array.shape, limits, strict=True)
    ):
        raise InputError(
            f"{name} must be {shape}, of at most {list(limits)}; its shape is {list(array.shape)}"
        )
    if not (finite := np.isfinite(array)).all():
        where = np.argwhere(~finite)[0]
        raise InputError(f"{name}{where.tolist()} is {array[tuple(where)]}, and must be finite")
    return list(array.tolist())
