"""What a stream's last chunk says about the next: a first guess, and whether the policy can be skipped."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from foretell.api.control import ControlOptions, Observation
from foretell.media.picture import Thumbnail
from foretell.vla.actions import ActionSpace

_STEADY = math.cos(math.radians(2))  # FlashVLA's bound on the angle between two actions


@dataclass(frozen=True, eq=False)
class Plan:
    observation: Observation
    tokens: np.ndarray
    """[steps, size], from the observation's step on."""
    actions: np.ndarray
    """As they were sent."""
    earlier: np.ndarray
    """[0 or 1, size]: the tokens of the step before."""
    seen: Sequence[Thumbnail]
    """The last pictures that the policy read, if reuse is on."""
    reuses: int

    def leads_to(self, observation: Observation) -> bool:
        return observation.episode == self.observation.episode and observation.step >= self.observation.step

    def shifted(self, step: int, count: int) -> np.ndarray:
        """The tokens of `count` steps from `step` on. The last action fills what is beyond the plan."""
        first = min(step - self.observation.step, len(self.tokens))
        return self.tokens.take(np.arange(first, first + count), axis=0, mode="clip")

    def action_before(self, step: int) -> np.ndarray | None:
        passed = min(step - self.observation.step, len(self.actions))
        return self.actions[passed - 1] if passed else None

    def is_reusable(
        self, observation: Observation, seen: Sequence[Thumbnail], space: ActionSpace, options: ControlOptions
    ) -> bool:
        """FlashVLA's gate on the last two actions. The pictures stand in for its test of past tokens."""
        last = np.concatenate([self.earlier, self.tokens])[-2:]
        if self.reuses >= options.max_reuses or len(last) < 2:
            return False
        if observation.instruction != self.observation.instruction:
            return False
        if not all(a.resembles(b, options.reuse_change) for a, b in zip(seen, self.seen, strict=True)):
            return False
        actions = space.decode(np.concatenate([self.earlier, self.tokens]).flatten().tolist())
        closed = actions[:, space.grippers] > np.array(space.middles)
        a, b = np.delete(actions[-2:], space.grippers, 1)
        return bool((closed == closed[0]).all() and a @ b > _STEADY * np.linalg.norm(a) * np.linalg.norm(b))
