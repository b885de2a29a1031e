"""Gymnasium's vectorised CartPole, with a compiled step and a reset of chosen copies."""

import math
from functools import cached_property

import numpy as np

from ..backend import FastPath, compiled, difference
from ..original import Original
from .copies import RESULTS, Native, Outcome


class CartPoles(Native, FastPath):
    """Gymnasium's env holds the state, the constants and the random generator."""

    def reset(self, which: np.ndarray, observation: np.ndarray) -> None:
        env, count = self._env, np.count_nonzero(which)
        if count == len(which):
            super().reset(which, observation)
        else:
            starts = env.np_random.uniform(env.low, env.high, (4, count))
            env.state[:, which], env.steps[which], observation[which] = starts, 0, starts.T

    def step(self, actions: np.ndarray, observation: np.ndarray) -> Outcome:
        step = self._kernel if self._kernel_serves(self._env) else self._plain
        return step(actions, observation)

    def _plain(self, actions: np.ndarray, observation: np.ndarray) -> Outcome:
        self._env.prev_done[:] = False  # or Gymnasium would restart those copies itself
        return super().step(actions, observation)

    @cached_property
    def _original(self) -> Original:
        return Original(type(self._env), ["step"])

    def _trial(self) -> str | None:
        """256 carts on both sides of every limit."""
        results = []
        for step in (CartPoles._plain, CartPoles._kernel):
            env, random = type(self._env)(256), np.random.default_rng(0)
            env.state = random.uniform(-1, 1, (4, 256)) * [[3.0], [3.0], [0.3], [3.0]]
            env.steps = env.max_episode_steps - random.integers(1, 4, 256, np.int32)
            actions, seen = random.integers(2, size=256), np.zeros((256, 4), np.float32)
            results.append((seen, *step(CartPoles(env), actions, seen)))
        return difference(RESULTS, *results)

    def _kernel(self, actions: np.ndarray, observation: np.ndarray) -> Outcome:
        env = self._env
        masses = env.masspole, env.total_mass, env.length, env.gravity, env.force_mag
        limits = env.x_threshold, env.theta_threshold_radians, env.max_episode_steps
        flags = _step(env.state, env.steps, actions, observation, env.tau, *masses, *limits)
        return np.ones(len(actions), np.float32), flags[0], flags[1], flags[2]


@compiled
def _step(
    state: np.ndarray, steps: np.ndarray, actions: np.ndarray, observation: np.ndarray, dt: float,
    pole: float, mass: float, length: float, gravity: float, push: float,
    farthest: float, steepest: float, time_limit: int,
) -> np.ndarray:  # fmt: skip
    """One Euler step (Barto et al. 1983). Returns terminated, truncated and success as rows."""
    flags = np.zeros((3, len(steps)), np.bool_)
    for i in range(len(steps)):
        if actions[i] != 0 and actions[i] != 1:
            raise ValueError("the action must be 0 or 1")
        sin, cos, spin = math.sin(state[2, i]), math.cos(state[2, i]), state[3, i]
        drive = ((push if actions[i] else -push) + pole * length * spin**2 * sin) / mass
        tilting = (gravity * sin - cos * drive) / (length * (4 / 3 - pole * cos**2 / mass))
        rates = state[1, i], drive - pole * length * tilting * cos / mass, spin, tilting
        for k in range(4):
            state[k, i] += dt * rates[k]
            observation[i, k] = state[k, i]
        steps[i] += 1
        flags[0, i] = abs(state[0, i]) > farthest or abs(state[2, i]) > steepest
        flags[1, i] = steps[i] >= time_limit
    return flags
