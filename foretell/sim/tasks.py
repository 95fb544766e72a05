"""Six of Meta-World's tasks, changed so that the two of a pair differ in the instruction alone.

In the stock tasks a drawer that is to be opened starts shut, which gives the task away. Here both tasks of a
pair start part-way, with the object placed at random within one range. Success is judged as in stock.
"""

from typing import NamedTuple

RATE = 80  # steps a second
MAX_STEPS = 200
CAMERA = "front"
GRIPPER = 3
"""An action moves the hand along x, y and z, and closes the gripper. Each value is from -1 to 1."""


class Fixture(NamedTuple):
    """A task's object: the range of its position, its joint, and that joint's position at the start."""

    low: tuple[float, float, float]
    high: tuple[float, float, float]
    joint: str
    start: float
    lever: bool = False  # whether its handle turns rather than slides


FIXTURES = {
    "drawer": Fixture((-0.15, 0.85, 0.0), (0.15, 0.92, 0.0), "goal_slidey", -0.1),
    "window": Fixture((-0.15, 0.7, 0.2), (0.15, 0.9, 0.2), "window_slide", 0.1),
    "faucet": Fixture((-0.15, 0.75, 0.0), (0.15, 0.85, 0.0), "knob_Joint_1", 0.0, lever=True),
}
TASKS = {f"{name}-{verb}": f"{verb} the {name}" for name in FIXTURES for verb in ("open", "close")}
"""Each task's instruction."""
