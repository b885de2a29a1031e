"""Steps copies of Gymnasium's planar MuJoCo tasks with one round of NumPy calls for them all.

Half of a Gymnasium step on these tasks is Python arithmetic on a few numbers. Here each copy is
still Gymnasium's env, with its physics and its resets. Only the observation, the reward and the
test for a fall are worked out together, as the -v5 tasks define them.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple, cast

import gymnasium as gym
import numpy as np

from ..backend import FastPath, difference
from ..original import Original
from .copies import RESULTS, Outcome, Separate


class _Body(NamedTuple):
    control_cost: float
    healthy_reward: float = 0.0
    fastest_seen: float = math.inf  # velocities are clipped to this in the observation
    height: tuple[float, float] = (-math.inf, math.inf)
    pitch: float = math.inf
    others: float = math.inf  # the limit on the remaining positions and the velocities


_BODIES = {
    "gymnasium.envs.mujoco.half_cheetah_v5:HalfCheetahEnv": _Body(0.1),
    "gymnasium.envs.mujoco.hopper_v5:HopperEnv": _Body(1e-3, 1, 10, (0.7, math.inf), 0.2, 100),
    "gymnasium.envs.mujoco.walker2d_v5:Walker2dEnv": _Body(1e-3, 1, 10, (0.8, 2.0), 1.0),
}
_STEP = {"step", "do_simulation", "_step_mujoco_simulation", "_get_obs", "_get_rew"}
_STEP |= {"control_cost", "healthy_reward", "is_healthy"}  # what the kernel stands in for


class Locomotion(Separate, FastPath):
    def __init__(self, envs: list[gym.Env]) -> None:
        from mujoco import mj_step  # pyright: ignore

        super().__init__(envs)
        core, spec = self._core, cast(Any, envs[0].spec)
        self._body, self._time_limit = _BODIES[spec.entry_point], spec.max_episode_steps
        self._mj_step, self._repeats, self._seconds = mj_step, core.frame_skip, core.dt
        self._state = np.zeros((len(envs), 1 + self.observation_shape[0]))
        self._steps = np.zeros(len(envs), int)
        self._highest = np.full(self.observation_shape, self._body.others, float)
        self._highest[1] = self._body.pitch
        self._lowest = -self._highest
        self._lowest[0], self._highest[0] = self._body.height

    @cached_property
    def _core(self) -> Any:
        return self._envs[0].unwrapped

    @cached_property
    def _original(self) -> Original:
        return Original(type(self._core), _STEP.intersection(dir(self._core)))

    @cached_property
    def _copies(self) -> list[tuple[Any, ...]]:
        """The arrays are views of MuJoCo's memory, so a copy of this object makes its own."""
        cores: list[Any] = [env.unwrapped for env in self._envs]
        return [(c.model, c.data, c.data.ctrl, c.data.qpos, c.data.qvel) for c in cores]

    @staticmethod
    def serves(env: gym.Env) -> bool:
        """Whether it is one of those tasks with its own settings, and no wrapper changes it."""
        spec: Any = env.spec
        is_as_registered = not (spec.kwargs or spec.additional_wrappers)
        return spec.entry_point in _BODIES and is_as_registered and bool(spec.max_episode_steps)

    def reset(self, which: np.ndarray, observation: np.ndarray) -> None:
        super().reset(which, observation)
        self._steps[which] = 0

    def step(self, actions: np.ndarray, observation: np.ndarray) -> Outcome:
        step = self._kernel if self._kernel_serves(self._core) else self._plain
        return step(actions, observation)

    def _plain(self, actions: np.ndarray, observation: np.ndarray) -> Outcome:
        reward, fallen, _, success = super().step(actions, observation)
        self._steps += 1  # Gymnasium's own count misses the kernel's steps
        return reward, fallen, self._steps >= self._time_limit, success

    def _trial(self) -> str | None:
        """One more copy flails for long enough to fall."""
        results, scratch = [], Locomotion([gym.make(self._core.spec.id)])
        shape = 96, 1, *self._core.action_space.shape
        for step in (scratch._plain, scratch._kernel):
            scratch.seeds, rows, done = [0], [], np.ones(1, bool)
            for actions in np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32):
                scratch.reset(done, seen := np.zeros((1, *self.observation_shape), np.float32))
                rows.append((seen, *step(actions, seen)))
                done = rows[-1][2]
            results.append([np.concatenate(column) for column in zip(*rows, strict=True)])
        scratch.close()
        return difference(RESULTS, *results)

    def _kernel(self, actions: np.ndarray, observation: np.ndarray) -> Outcome:
        body, state, split = self._body, self._state, self._core.model.nq
        x_before, parts = np.array([copy[3][0] for copy in self._copies]), []
        for i, (model, data, control, positions, velocities) in enumerate(self._copies):
            self.active, control[:] = i, actions[i]
            self._mj_step(model, data, self._repeats)
            parts += positions, velocities
        np.concatenate(parts, out=state.reshape(-1))
        self._steps += 1
        observation[:] = seen = state[:, 1:]
        speed = (state[:, 0] - x_before) / self._seconds
        reward = speed - body.control_cost * np.vecdot(actions, actions)
        fallen, success = np.zeros(len(state), bool), np.zeros(len(state), bool)
        if body.healthy_reward:
            healthy: Any = ((self._lowest < seen) & (seen < self._highest)).all(1)
            reward, fallen = reward + body.healthy_reward * healthy, ~healthy
            velocities = observation[:, split - 1 :]
            velocities.clip(-body.fastest_seen, body.fastest_seen, velocities)
        return reward.astype(np.float32), fallen, self._steps >= self._time_limit, success
