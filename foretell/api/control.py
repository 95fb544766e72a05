"""Robot control: its options, what a robot sends, and the chunks of actions that come back."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal

from foretell.api.errors import InputError, OptionError
from foretell.api.events import Stats
from foretell.api.options import MAX_PROMPT_CHARACTERS, check_choice, check_range
from foretell.api.vision import Picture

MAX_CAMERAS, MAX_VALUES, MAX_HORIZON = 8, 256, 64

ControlDraft = Literal["auto", "none", "jacobi", "repeat"]
Status = Literal["complete", "partial", "replaced", "expired", "refused", "lost"]
Action = tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class ControlOptions:
    """How to turn observations into actions. A tuple of one value stands for every dimension."""

    draft: ControlDraft = "auto"
    """`auto` is `jacobi`. Drafts change speed, not actions."""
    horizon: int | None = None
    """Actions in a chunk. None is the policy's own number."""
    norm_key: str | None = None
    """Which of a checkpoint's action statistics to use. It may be left out if there is only one."""
    crop: float = 1.0
    """The share of each picture's area that is kept, around its centre."""
    gripper_values: tuple[float, ...] = ()
    """What to send for a gripper in the lower half of its range, and in the upper. Empty sends its value."""
    max_action: tuple[float, ...] = ()
    """The largest size of each value. Grippers are left alone."""
    max_change: tuple[float, ...] = ()
    """The most that each value may differ from the step before. Grippers are left alone."""
    early_exit: int = 0
    """Stop Jacobi iteration after this many passes. Above 0 is lossy."""
    tolerance: tuple[int, ...] = ()
    """The bins by which a drafted value may be off. Never a gripper's. Above 0 is lossy."""
    keep_visual: float = 1.0
    """The share of the visual tokens that the policy reads. Under 1 is lossy."""
    max_reuses: int = 0
    """How many observations in a row may be answered by carrying a steady motion on. Above 0 is lossy."""
    reuse_change: float = 0.25
    """There is no reuse if some small area of a picture has changed by more than this share of the range
    from black to white."""

    def __post_init__(self) -> None:
        check_choice("draft", self.draft, ControlDraft)
        for name in ("gripper_values", "max_action", "max_change", "tolerance"):
            values = getattr(self, name)
            if not isinstance(values, tuple | list) or len(values) > MAX_VALUES:
                raise OptionError(f"{name} must be a tuple of at most {MAX_VALUES} numbers, not {values!r}")
            object.__setattr__(self, name, tuple(values))
            for value in values:
                check_range(name, value, *((-1e9, 1e9) if name == "gripper_values" else (0, math.inf)))
        if len(self.gripper_values) not in (0, 2):
            raise OptionError(f"gripper_values must be two numbers, not {self.gripper_values}")
        counts = [("early_exit", self.early_exit, 0, 1024), ("max_reuses", self.max_reuses, 0, 16)]
        counts += [("tolerance", radius, 0, 255) for radius in self.tolerance]
        counts += [] if self.horizon is None else [("horizon", self.horizon, 1, MAX_HORIZON)]
        for name, count, low, high in counts:
            if not isinstance(count, int):
                raise OptionError(f"{name} must be a whole number, not {count!r}")
            check_range(name, count, low, high)
        for name in ("crop", "keep_visual"):
            check_range(name, getattr(self, name), 0.01, 1)
        check_range("reuse_change", self.reuse_change, 0, 1)
        if not isinstance(self.norm_key, str | None):
            raise OptionError(f"norm_key must be a string, not {self.norm_key!r}")
        if self.early_exit and self.draft not in ("auto", "jacobi"):
            raise OptionError(f"early_exit needs Jacobi iteration, not draft {self.draft!r}")
        if any(self.tolerance) and self.draft == "none":
            raise OptionError("tolerance needs a draft, not draft 'none'")


@dataclass(frozen=True, eq=False)
class Observation:
    """What the robot senses at one step. Arrays are copied, so the caller may write into them again."""

    images: Mapping[str, Picture]
    """By camera."""
    instruction: str
    state: Sequence[float] = ()
    """The robot's own."""
    episode: int = field(default=0, kw_only=True)
    step: int = field(default=0, kw_only=True)
    deadline: float | None = field(default=None, kw_only=True)
    """Seconds from its arrival at the policy."""
    scheduled: Sequence[Sequence[float]] = field(default=(), kw_only=True)
    """Actions from `step` on that will be carried out whatever the reply. The chunk starts with them."""

    def __post_init__(self) -> None:
        if not isinstance(self.images, Mapping) or not all(isinstance(name, str) for name in self.images):
            raise InputError("images must map each camera's name to its picture")
        if not 1 <= len(self.images) <= MAX_CAMERAS:
            raise InputError(f"images must have 1 to {MAX_CAMERAS} cameras, not {len(self.images)}")
        object.__setattr__(self, "images", {name: _copy(picture) for name, picture in self.images.items()})
        if not isinstance(self.instruction, str) or len(self.instruction) > MAX_PROMPT_CHARACTERS:
            raise InputError(f"instruction must be a string of at most {MAX_PROMPT_CHARACTERS} characters")
        try:
            self.instruction.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"instruction is not valid Unicode at character {error.start}") from error
        object.__setattr__(self, "state", tuple(_numbers("state", self.state, (MAX_VALUES,))))
        rows = _numbers("scheduled", self.scheduled, (MAX_HORIZON, MAX_VALUES))
        object.__setattr__(self, "scheduled", tuple(map(tuple, rows)))
        for name in ("episode", "step"):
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
    """`partial` was cut short by the deadline. The last four have no actions: a newer observation came
    before this one was started, the deadline came before any new action, see `error`, or a client had no
    server."""
    actions: tuple[Action, ...] = ()
    """Action `i` is for `step + i`."""
    forced: int = 0
    """How many of the first actions are the scheduled ones."""
    confirmed: int = 0
    """How many of the first actions were forced or verified. Under all only after early exit or reuse."""
    grippers: tuple[int, ...] = ()
    """The dimensions that must never be averaged."""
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


def _numbers(name: str, values: object, most: tuple[int, ...]) -> list[Any]:
    import numpy as np

    shape = "a list of numbers" if len(most) == 1 else "a list of actions of one size"
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name} must be {shape}") from error
    if array.shape == (0,):
        return []
    if array.ndim != len(most) or any(size > limit for size, limit in zip(array.shape, most, strict=True)):
        raise InputError(f"{name} must be {shape}, of at most {list(most)}; its shape is {list(array.shape)}")
    if not (finite := np.isfinite(array)).all():
        where = np.argwhere(~finite)[0]
        raise InputError(f"{name}{where.tolist()} is {array[tuple(where)]}, and must be finite")
    return list(array.tolist())
