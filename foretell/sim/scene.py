"""One task's simulator and camera."""

import contextlib
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from foretell.api.errors import UnavailableError
from foretell.sim.tasks import FIXTURES, TASKS

IMAGE_SIZE = 96

_HAND, _HANDLE = slice(0, 3), slice(4, 7)  # in Meta-World's observation
_CAMERA_POSE = {"lookat": (0.0, 0.72, 0.13), "distance": 0.95, "azimuth": 140.0, "elevation": -28.0}

# The faucet's expert. Distances are in metres.
_HANDLE_DROP = 0.03  # Meta-World's expert lowers the hand, and is told that the handle is this much lower
_MAX_HEIGHT, _MAX_DISTANCE = 0.04, 0.09  # of the hand from the handle, for a push to start
_PUSH_AHEAD, _PUSH_INWARD = 0.04, 0.03
_GAIN = 25.0  # as in Meta-World's experts


class Scene:
    """A task's environment. Use it on one thread, which owns its graphics context."""

    def __init__(self, task: str) -> None:
        if sys.platform == "linux":  # read at import; these work with or without a display
            os.environ.setdefault("MUJOCO_GL", "egl")
            os.environ.setdefault("EGL_PLATFORM", "surfaceless")
            os.environ.setdefault("LP_NUM_THREADS", "0")  # so small a picture is drawn faster by one thread
        if "torch" in sys.modules:  # which may import Triton later; that crashes once Mesa's LLVM is loaded
            with contextlib.suppress(ImportError):
                importlib.import_module("triton")
        try:
            import mujoco
            from metaworld.env_dict import ALL_V3_ENVIRONMENTS
            from metaworld.policies import ENV_POLICY_MAP
        except (ImportError, AttributeError) as error:
            raise _no_graphics(error) from error
        self.task, self.instruction = task, TASKS[task]
        self._fixture = FIXTURES[task.partition("-")[0]]
        self._mujoco, self._expert = mujoco, ENV_POLICY_MAP[f"{task}-v3"]()  # type: ignore[abstract]
        self._env = env = ALL_V3_ENVIRONMENTS[f"{task}-v3"]()
        env._set_task_called, env._freeze_rand_vec, env._partially_observable = True, True, False
        env.model.vis.quality.shadowsize = env.model.vis.quality.offsamples = 0
        self._camera, self._options = mujoco.MjvCamera(), mujoco.MjvOption()
        for name, value in _CAMERA_POSE.items():
            setattr(self._camera, name, value)
        self._options.sitegroup[:] = 0  # the goal's marker would show which task it is
        self._renderers: dict[int, Any] = {}
        self._obs = self._object_pos = np.empty(0)

    def reset(self, generator: np.random.Generator) -> None:
        env, fixture = self._env, self._fixture
        env._last_rand_vec = self._object_pos = generator.uniform(fixture.low, fixture.high)
        env.reset()
        env.data.joint(fixture.joint).qpos = fixture.start
        self._mujoco.mj_forward(env.model, env.data)
        self._obs = env._get_obs()

    @property
    def state(self) -> np.ndarray:
        """The hand's position and the gripper's opening, and nothing about the object or the goal."""
        return self._obs[:4].copy()

    def step(self, action: Sequence[float] | np.ndarray) -> bool:
        """Apply an action, and return whether the task is done."""
        self._obs, _, _, _, info = self._env.step(np.asarray(action, dtype=np.float32))
        return bool(info["success"])

    def expert_action(self) -> np.ndarray:
        """The action of Meta-World's scripted expert, which sees the true state. A faucet's push is ours."""
        obs = self._obs.copy()
        if self._fixture.lever:
            push = _turn_lever(obs[_HAND], obs[_HANDLE], self._object_pos, 1 if "close" in self.task else -1)
            if push is not None:
                return push
            obs[_HANDLE][2] -= _HANDLE_DROP
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that its actions will be clipped
            return np.asarray(self._expert.get_action(obs)).clip(-1, 1)

    def picture(self, side: int = IMAGE_SIZE) -> np.ndarray:
        """uint8 [side, side, 3]"""
        if side not in self._renderers:
            try:
                self._renderers[side] = self._mujoco.Renderer(self._env.model, side, side)
            except Exception as error:  # each graphics library has errors of its own
                raise _no_graphics(error) from error
        renderer = self._renderers[side]
        renderer.update_scene(self._env.data, self._camera, self._options)
        renderer.scene.flags[self._mujoco.mjtRndFlag.mjRND_REFLECTION] = False
        return np.asarray(renderer.render())

    def close(self) -> None:
        for renderer in self._renderers.values():
            with contextlib.suppress(AttributeError):
                renderer.render()  # makes its context current; closing frees names in whichever one is
            renderer.close()
        self._renderers.clear()


def _turn_lever(hand: np.ndarray, handle: np.ndarray, pivot: np.ndarray, sign: int) -> np.ndarray | None:
    """An action that turns a faucet in one arc, if the hand is down behind the handle. Sign 1 is clockwise.

    Meta-World's expert pushes above the handle, out of the zone in which it pushes, and so lifts and comes
    back over and over. A policy that imitates it two steps late flies over the handle.
    """
    outward = (handle - pivot) * (1, 1, 0)
    outward /= np.linalg.norm(outward)
    ahead, offset = np.cross(outward, (0, 0, sign)), hand - handle
    if offset[2] >= _MAX_HEIGHT or np.linalg.norm(offset[:2]) >= _MAX_DISTANCE or offset @ ahead >= 0:
        return None
    move = _GAIN * (_PUSH_AHEAD * ahead - _PUSH_INWARD * outward - offset)
    return np.append(move.clip(-1, 1), 1.0)


def _no_graphics(error: Exception) -> UnavailableError:
    return UnavailableError(
        f"the simulator cannot draw ({error}); on Debian, install libegl1, libgl1 and libgl1-mesa-dri"
    )
