"""Steps copies of Gymnasium's planar MuJoCo tasks with one round of NumPy calls for them all.

Half of a Gymnasium step on these tasks is Python arithmetic on a few numbers. Here each copy is
still Gymnasium's env, with its physics and its resets. Only the observation, the reward and the
test for a fall are worked out together, as the -v5 tasks define them.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from ..backend import FastPath
from ..proof import difference
from .copies import RESULTS, Outcome, Separate

_ANY = (-math.inf, math.inf)


class _Body(NamedTuple):
    control_cost: float
    healthy_reward: float = 0.0
    fastest_seen: float = math.inf  # velocities are clipped to this in the observation
    height: tuple[float, float] = _ANY
    pitch: float = math.inf
    others: float = math.inf  # the limit on the remaining positions and the velocities


_BODIES = {
    "gymnasium.envs.mujoco.half_cheetah_v5:HalfCheetahEnv": _Body(0.1),
    "gymnasium.envs.mujoco.hopper_v5:HopperEnv": _Body(1e-3, 1, 10, (0.7, math.inf), 0.2, 100),
    "gymnasium.envs.mujoco.walker2d_v5:Walker2dEnv": _Body(1e-3, 1, 10, (0.8, 2.0), 1.0),
}


class Locomotion(Separate, FastPath):
    _subject = property(lambda self: self._envs[0].unwrapped)
    _settings = property(lambda self: self._envs[0].spec.id)

    def __init__(self, envs: list[gym.Env]) -> None:
        from mujoco import mj_step  # pyright: ignore

        super().__init__(envs)
        spec: Any = envs[0].spec
        core: Any = envs[0].unwrapped
        self._body, self._time_limit = _BODIES[spec.entry_point], spec.max_episode_steps
        self._mj_step, self._repeats, self._seconds = mj_step, core.frame_skip, core.dt
        self._positions = core.model.nq
        self._state = np.zeros((len(envs), 1 + self.observation_shape[0]))
        self._steps = np.zeros(len(envs), int)
        self._highest = np.full(self.observation_shape, self._body.others, float)
        self._highest[1] = self._body.pitch
        self._lowest = -self._highest
        self._lowest[0], self._highest[0] = self._body.height

    @cached_property
    def _copies(self) -> list[tuple[Any, ...]]:
        """The arrays are views of MuJoCo's memory, so a copy of this object makes its own."""
        cores: list[Any] = [env.unwrapped for env in self._envs]
        return [(c.model, c.data, c.data.ctrl, c.data.qpos, c.data.qvel) for c in cores]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_copies"}

    @staticmethod
    def serves(env: gym.Env) -> bool:
        """Whether it is one of those tasks with its own settings, and no wrapper changes it."""
        spec = env.spec
        return (
            spec is not None
            and spec.entry_point in _BODIES
            and spec.max_episode_steps is not None
            and not (spec.kwargs or spec.additional_wrappers)
        )

    def reset(self, which: np.ndarray, observation: np.ndarray) -> None:
        super().reset(which, observation)
        self._steps[which] = 0

    def step(self, actions: np.ndarray, observation: np.ndarray) -> Outcome:
        return self._serve(actions, observation)

    def _plain(self, actions: np.ndarray, observation: np.ndarray) -> Outcome:
        reward, fallen, _, success = super().step(actions, observation)
        self._steps += 1  # Gymnasium's own count misses the kernel's steps
        return reward, fallen, self._steps >= self._time_limit, success

    def _trial(self) -> str | None:
        """One more copy flails for long enough to fall."""
        results, scratch = [], Locomotion([gym.make(self._settings)])
        shape = 96, 1, *scratch._subject.action_space.shape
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
        body, state, split = self._body, self._state, self._positions
        x_before = np.empty(len(state))
        for i, (model, data, control, positions, velocities) in enumerate(self._copies):
            self.active = i
            control[:], x_before[i] = actions[i], positions[0]
            self._mj_step(model, data, self._repeats)
            state[i, :split], state[i, split:] = positions, velocities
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
