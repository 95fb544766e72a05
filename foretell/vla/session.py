"""One robot's observations in turn. Each is checked and answered, and its chunk is the next one's draft."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from PIL.Image import Image

from foretell.api.control import Chunk, ControlOptions, Observation
from foretell.api.errors import InputError, OptionError
from foretell.decoding.engine import Engine
from foretell.decoding.jobs import Meter
from foretell.media.picture import Thumbnail, load_picture
from foretell.vla.limits import Limits
from foretell.vla.policy import ActionTokenizer
from foretell.vla.runner import ChunkRequest, ChunkTokens, PolicyRunner

_MIN_COSINE = math.cos(math.radians(2))  # FlashVLA's bound on the angle between two actions


@dataclass(frozen=True, eq=False)
class _LastChunk:
    observation: Observation
    tokens: np.ndarray
    """[steps, size], from the observation's step on."""
    origin: np.ndarray
    """[size]: what the tokens count from."""
    actions: np.ndarray
    """[steps, size], as they were sent."""
    previous_tokens: np.ndarray
    """[0 or 1, size]: those of the step before."""
    thumbnails: Sequence[Thumbnail]
    """Of the last pictures that the policy read, if reuse is on."""
    reuses: int

    def precedes(self, observation: Observation) -> bool:
        return observation.episode == self.observation.episode and observation.step >= self.observation.step

    def tokens_from(self, step: int, count: int) -> np.ndarray:
        """[count, size], from `step` on. The last action fills what is beyond the chunk."""
        first = min(step - self.observation.step, len(self.tokens))
        return self.tokens.take(np.arange(first, first + count), axis=0, mode="clip")

    def action_before(self, step: int) -> np.ndarray | None:
        passed = min(step - self.observation.step, len(self.actions))
        return self.actions[passed - 1] if passed else None


class Session:
    def __init__(self, engine: Engine, runner: PolicyRunner, options: ControlOptions) -> None:
        self._engine, self._runner, self._options = engine, runner, options
        self._policy = policy = runner.policy
        runner.check(options)
        self._tokenizer = ActionTokenizer(policy.action_space(options.norm_key), options)
        self._limits = Limits(self._tokenizer.space, options)
        self._horizon = options.horizon or policy.horizon
        if self._horizon > policy.max_horizon:
            raise OptionError(f"horizon is at most {policy.max_horizon} for this policy, not {self._horizon}")
        self._last: _LastChunk | None = None

    def answer(
        self,
        observation: Observation,
        arrived: float,
        watch: Callable[[Future[ChunkTokens]], None] | None = None,
    ) -> Chunk:
        """`arrived` is by `time.monotonic`. `watch` is given the work, and may cancel it."""
        began, meter, options, tokenizer = time.perf_counter(), Meter(), self._options, self._tokenizer
        episode, step, size = observation.episode, observation.step, tokenizer.space.size
        images, state = self._images(observation), self._state(observation)
        scheduled, origin = self._scheduled(observation), tokenizer.space.origin(state)
        last = self._last if self._last is not None and self._last.precedes(observation) else None
        start = self._limits.start(state, scheduled, None if last is None else last.action_before(step))
        encoding = self._policy.preprocess(images, observation.instruction, state)
        thumbnails = [Thumbnail(image) for image in images] if options.max_reuses else []

        # Guess the tokens [1 + horizon, size] of the step before and of the chunk.
        forced = tokenizer.encode(scheduled, origin)
        if last is None:
            guesses = np.tile(forced[-size:] or [tokenizer.space.bins // 2] * size, (1 + self._horizon, 1))
        else:
            guesses = tokenizer.space.rebase(
                last.tokens_from(step - 1, 1 + self._horizon), last.origin, origin
            )
        guess = guesses[1 + len(scheduled) :].flatten().tolist()
        meter.seconds = time.perf_counter() - began

        # Reuse that guess, or have the policy verify it.
        deadline, output, reuses = arrived + (observation.deadline or math.inf), ChunkTokens([], 0), 0
        in_time = time.monotonic() < deadline
        if in_time and last is not None and self._can_reuse(last, observation, thumbnails):
            output, thumbnails, reuses = ChunkTokens(guess, 0), list(last.thumbnails), last.reuses + 1
            meter.lossy.add("action_reuse")
        elif in_time:
            before, averaged = guesses[0].tolist(), tokenizer.space.averaged.tolist()
            request = ChunkRequest(encoding, options, meter, guess, forced, before, tokenizer.radii, averaged)
            # No slack: an observation with a far deadline should still not wait behind those with none.
            future = self._engine.submit(self._runner.generate(request), meter, 0.0, deadline)
            if watch is not None:
                watch(future)
            with suppress(TimeoutError):
                output = future.result()

        # Turn the tokens of whole actions into actions.
        if not (tokens := output.tokens[: len(output.tokens) // size * size]):
            return Chunk(episode=episode, step=step, status="expired", stats=meter.stats())
        clipped = self._limits.clip(unclipped := tokenizer.decode(tokens, origin), start)
        if not np.array_equal(clipped, unclipped):
            meter.lossy.add("limits")
        actions, all_tokens = np.concatenate([scheduled, clipped]), np.reshape(forced + tokens, (-1, size))
        previous_tokens = guesses[:0] if last is None else guesses[:1]
        self._last = _LastChunk(observation, all_tokens, origin, actions, previous_tokens, thumbnails, reuses)
        max_change = self._limits.max_change
        return Chunk(
            episode=episode,
            step=step,
            status="complete" if len(actions) == self._horizon else "partial",
            actions=tuple(map(tuple, actions.tolist())),
            forced=len(scheduled),
            confirmed=len(scheduled) + output.confirmed // size,
            grippers=tokenizer.space.grippers,
            max_change=tuple(max_change.tolist()) if np.isfinite(max_change).any() else (),
            stats=meter.stats(),
        )

    def _can_reuse(self, last: _LastChunk, observation: Observation, thumbnails: Sequence[Thumbnail]) -> bool:
        """FlashVLA's gate on the last two actions. The pictures stand in for its test of past tokens."""
        options, space = self._options, self._tokenizer.space
        if last.reuses >= options.max_reuses or observation.instruction != last.observation.instruction:
            return False
        actions = space.decode(np.concatenate([last.previous_tokens, last.tokens]), last.origin)
        pictures = zip(thumbnails, last.thumbnails, strict=True)
        if len(actions) < 2 or not all(now.resembles(then, options.reuse_change) for now, then in pictures):
            return False
        upper = actions[:, space.grippers] > space.gripper_thresholds
        motions = np.where(space.profile.is_absolute, np.diff(actions, axis=0, prepend=actions[:1]), actions)
        a, b = np.delete(motions[-2:], space.grippers, 1)
        return bool((upper == upper[0]).all() and a @ b > _MIN_COSINE * np.linalg.norm(a) * np.linalg.norm(b))

    def _images(self, observation: Observation) -> list[Image]:
        given, cameras = list(observation.images), self._policy.cameras
        if not cameras and len(given) > 1:
            raise InputError(f"images has the cameras {given}, and this policy takes one picture")
        if not set(cameras) <= set(given):
            raise InputError(f"images has the cameras {given}, and this policy needs {list(cameras)}")
        pictures = [load_picture(observation.images[name], f"images[{name!r}]") for name in cameras or given]
        return [_center_crop(picture, self._options.crop) for picture in pictures]

    def _state(self, observation: Observation) -> tuple[float, ...]:
        state, size = tuple(observation.state), self._policy.state_size
        if size and len(state) != size:
            raise InputError(f"state has {len(state)} values, and this policy needs {size}")
        return state[:size]

    def _scheduled(self, observation: Observation) -> np.ndarray:
        rows, size = observation.scheduled, self._tokenizer.space.size
        if rows and len(rows[0]) != size:
            raise InputError(f"scheduled has actions of {len(rows[0])} values, and this policy's have {size}")
        if len(rows) >= self._horizon:
            raise InputError(f"scheduled has {len(rows)} actions, which fill a chunk of {self._horizon}")
        return np.array(rows, dtype=float).reshape(-1, size)


def _center_crop(picture: Image, area: float) -> Image:
    width, height = (max(round(edge * area**0.5), 1) for edge in picture.size)
    left, top = (picture.width - width) // 2, (picture.height - height) // 2
    return picture if area == 1 else picture.crop((left, top, left + width, top + height))
