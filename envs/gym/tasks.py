"""The fly tasks as Gymnasium envs, for other libraries to train on."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from ..base import Tensors
from ..fly import FlyEnv
from ..registry import make_task

Info = dict[str, Any]


class GymTask(gymnasium.Env):
    """One fly. The info holds `is_success`, and `forced` where the task has forced steps."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, task: str, render_mode: str | None = None, **settings: Any) -> None:
        self._flies = FlyEnv(make_task(task, **settings), render_mode=render_mode)
        self.observation_space, self.action_space = _spaces(self._flies)
        self.metadata = {**self.metadata, "render_fps": round(1 / self._flies.task.step_seconds)}
        self.render_mode = render_mode

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        super().reset(seed=seed)
        if seed is not None:
            self._flies.reseed(seed)
        return self._unbatched(self._flies.raw_reset())

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        entries = self._flies.raw_step(torch.from_numpy(np.array([action], np.float32)))
        observation, info = self._unbatched(entries)
        ends = bool(entries["terminated"]), bool(entries["truncated"])
        return observation, float(entries["reward"]), *ends, info

    def render(self) -> Any:
        return self._flies.render() if self.render_mode else None

    def _unbatched(self, entries: Tensors) -> tuple[np.ndarray, Info]:
        info = {name: bool(flag[0]) for name, flag in _flags(entries).items()}
        return entries["observation"].numpy()[0], info


class GymVectorTask(VectorEnv):
    """Many flies in one compiled step, with any of Gymnasium's three ways to reset."""

    metadata = {**GymTask.metadata, "autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(
        self,
        task: str,
        num_envs: int = 1,
        render_mode: str | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        **settings: Any,
    ) -> None:
        flies = FlyEnv(make_task(task, **settings), num_envs=num_envs, render_mode=render_mode)
        self._flies, self._mode = flies, AutoresetMode(autoreset_mode)
        self._ended = np.zeros(num_envs, np.bool_)
        self.num_envs, self.render_mode = num_envs, render_mode
        self.single_observation_space, self.single_action_space = _spaces(flies)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        fps = round(1 / flies.task.step_seconds)
        self.metadata = {**self.metadata, "autoreset_mode": self._mode, "render_fps": fps}

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        which = (options or {}).get("reset_mask")
        if which is not None and (seed is not None or np.shape(which) != (self.num_envs,)):
            raise ValueError(f"reset_mask needs shape ({self.num_envs},), and cannot take a seed")
        super().reset(seed=seed)
        if seed is not None:
            self._flies.reseed(seed)
        if which is None:
            self._ended[:] = False
            return self._batched(self._flies.raw_reset())
        return self._batched(self._restart(np.array(which, np.bool_)))

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        entries = self._flies.raw_step(torch.from_numpy(np.array(actions, np.float32)))
        reward, terminated, truncated = (
            entries[name].numpy()[:, 0] for name in ("reward", "terminated", "truncated")
        )
        observation, info = self._batched(entries)
        if self._mode is AutoresetMode.NEXT_STEP and self._ended.any():
            for result in (reward, terminated, truncated, info["is_success"]):
                result[self._ended] = 0
            observation, fresh = self._batched(self._restart(self._ended.copy()))
            info = {**fresh, "is_success": info["is_success"]}
        self._ended = terminated | truncated
        if self._mode is AutoresetMode.SAME_STEP and self._ended.any():
            ended = self._ended.copy()
            final = np.full(self.num_envs, None)
            for index in np.flatnonzero(ended):
                final[index] = observation[index]
            last = {"final_obs": final, "final_info": info}
            observation, info = self._batched(self._restart(ended))
            info |= last | {f"_{name}": ended.copy() for name in last}
        return observation, reward, terminated, truncated, info

    def render(self) -> Any:
        return tuple(map(self._flies.render, range(self.num_envs))) if self.render_mode else None

    def _restart(self, which: np.ndarray) -> Tensors:
        self._ended[which] = False
        return self._flies.raw_reset(torch.from_numpy(which).unsqueeze(1))

    def _batched(self, entries: Tensors) -> tuple[np.ndarray, Info]:
        info = _flags(entries)
        present = {f"_{name}": np.ones(self.num_envs, np.bool_) for name in info}
        return entries["observation"].numpy(), info | present


def _flags(entries: Tensors) -> Info:
    names = {"success": "is_success", "forced": "forced"}
    return {name: entries[key].numpy()[:, 0] for key, name in names.items() if key in entries}


def _spaces(flies: FlyEnv) -> tuple[Box, Box]:
    any_finite = float(np.finfo(np.float32).max)
    observations = Box(-any_finite, any_finite, flies.task.observation_shape)
    return observations, Box(-1.0, 1.0, (flies.task.action_size,))
