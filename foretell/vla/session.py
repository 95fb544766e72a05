"""One robot's observations in turn. Each is checked, answered, and remembered for the next."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np
from PIL.Image import Image

from foretell.api.control import Chunk, ControlOptions, Observation
from foretell.api.errors import InputError, OptionError
from foretell.decoding.engine import Engine, Meter
from foretell.media.picture import Thumbnail, load_picture
from foretell.vla.actions import BINS, Robot
from foretell.vla.memory import Plan
from foretell.vla.policy import Policy
from foretell.vla.writer import Task, Writer, Written


class Session:
    def __init__(self, engine: Engine, policy: Policy, writer: Writer, options: ControlOptions) -> None:
        self._engine, self._policy, self._writer, self._options = engine, policy, writer, options
        self._robot = Robot(policy.action_space(options.norm_key), options)
        self._horizon = options.horizon or policy.horizon
        if self._horizon > policy.most_horizon:
            raise OptionError(
                f"horizon is at most {policy.most_horizon} for this policy, not {self._horizon}"
            )
        self._plan: Plan | None = None

    def answer(
        self, observation: Observation, arrived: float, watch: Callable[[Future[Written]], None] | None = None
    ) -> Chunk:
        """`arrived` is by `time.monotonic`. `watch` is given the work, and may cancel it."""
        began, meter, options, robot = time.perf_counter(), Meter(), self._options, self._robot
        images, scheduled = self._images(observation), self._scheduled(observation)
        encode = self._policy.prepare(images, observation.instruction, self._state(observation))
        plan = self._plan if self._plan is not None and self._plan.leads_to(observation) else None
        forced, size = robot.tokens(scheduled), robot.space.size
        if plan is None:
            known = np.tile(forced[-size:] or [BINS // 2] * size, (self._horizon + 1, 1))
        else:
            known = plan.shifted(observation.step - 1, self._horizon + 1)
        guess = known[1 + len(scheduled) :].flatten().tolist()
        seen = [Thumbnail(image) for image in images] if options.max_reuses else []
        deadline = arrived + (observation.deadline or math.inf)
        meter.seconds = time.perf_counter() - began

        reuses = 0
        if time.monotonic() >= deadline:
            written = Written([], 0)
        elif plan is not None and plan.is_reusable(observation, seen, robot.space, options):
            written, seen, reuses = Written(guess, 0), list(plan.seen), plan.reuses + 1
            meter.lossy.add("action_reuse")
        else:
            task = Task(encode, forced, guess, known[0].tolist(), robot.radii, options, meter)
            written = self._write(task, deadline, watch)

        tokens = written.tokens[: len(written.tokens) // size * size]
        episode, step = observation.episode, observation.step
        if not tokens:
            return Chunk(episode=episode, step=step, status="expired", stats=meter.stats())
        before = scheduled[-1] if len(scheduled) else None if plan is None else plan.action_before(step)
        limited = robot.limit(free := robot.actions(tokens), before)
        if not np.array_equal(limited, free):
            meter.lossy.add("limits")
        actions, earlier = np.concatenate([scheduled, limited]), known[: int(plan is not None)]
        self._plan = Plan(
            observation, np.reshape(forced + tokens, (-1, size)), actions, earlier, seen, reuses
        )
        return Chunk(
            episode=episode,
            step=step,
            status="complete" if len(actions) == self._horizon else "partial",
            actions=tuple(map(tuple, actions.tolist())),
            forced=len(scheduled),
            confirmed=len(scheduled) + written.confirmed // size,
            grippers=robot.space.grippers,
            stats=meter.stats(),
        )

    def _write(self, task: Task, deadline: float, watch: Callable[[Future[Written]], None] | None) -> Written:
        # No slack: an observation with a far deadline should still not wait behind those with none.
        future = self._engine.submit(self._writer.write(task), task.meter, 0.0, deadline)
        if watch is not None:
            watch(future)
        try:
            return future.result()
        except TimeoutError:
            return Written([], 0)

    def _images(self, observation: Observation) -> list[Image]:
        given, cameras = list(observation.images), self._policy.cameras
        if not cameras and len(given) > 1:
            raise InputError(f"images has the cameras {given}, and this policy takes one picture")
        if not set(cameras) <= set(given):
            raise InputError(f"images has the cameras {given}, and this policy needs {list(cameras)}")
        pictures = [load_picture(observation.images[name], f"images[{name!r}]") for name in cameras or given]
        return [_centre(picture, self._options.crop) for picture in pictures]

    def _state(self, observation: Observation) -> tuple[float, ...]:
        state, size = tuple(observation.state), self._policy.state_size
        if size and len(state) != size:
            raise InputError(f"state has {len(state)} values, and this policy needs {size}")
        return state[:size]

    def _scheduled(self, observation: Observation) -> np.ndarray:
        rows, size = observation.scheduled, self._robot.space.size
        if rows and len(rows[0]) != size:
            raise InputError(f"scheduled has actions of {len(rows[0])} values, and this policy's have {size}")
        if len(rows) >= self._horizon:
            raise InputError(f"scheduled has {len(rows)} actions, which fill a chunk of {self._horizon}")
        return np.array(rows, dtype=float).reshape(-1, size)


def _centre(picture: Image, area: float) -> Image:
    width, height = (max(round(edge * area**0.5), 1) for edge in picture.size)
    left, top = (picture.width - width) // 2, (picture.height - height) // 2
    return picture if area == 1 else picture.crop((left, top, left + width, top + height))
