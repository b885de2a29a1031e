"""Gymnasium's vectorised CartPole, with partial resets, and a compiled step and rollout."""

import ctypes
import math
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..backend import FastPath, compiled, difference, kernel_part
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

    def can_roll(self) -> bool:
        """Whether `rollout` may stand in for its steps and resets."""
        return self.seeds[0] is None and self._kernel_serves(self._env)

    def rollout(self, policy: Any, observation: np.ndarray) -> tuple[np.ndarray, ...]:
        """As many steps as `policy.actions` has columns, from `observation`, which is moved on.

        Returns the observations before and after each step, and then an `Outcome`, by env first.
        """
        env, (envs, steps) = self._env, policy.actions.shape
        seen = np.empty((2, envs, steps, 4), np.float32)
        flags, bits = np.zeros((3, envs, steps), np.bool_), env.np_random.bit_generator.ctypes
        draws = bits.next_double, bits.state_address, float(env.low), float(env.high)
        acting = policy.function, policy.context, policy.actions
        _roll(env.state, env.steps, observation, seen, flags, *acting, *draws, self._constants())
        return seen[0], seen[1], np.ones((envs, steps), np.float32), flags[0], flags[1], flags[2]

    def _plain(self, actions: np.ndarray, observation: np.ndarray) -> Outcome:
        self._env.prev_done[:] = False  # or Gymnasium would restart those copies itself
        return super().step(actions, observation)

    @cached_property
    def _original(self) -> Original:
        return Original(type(self._env), ["step"])

    def _trial(self) -> str | None:
        """256 carts on both sides of every limit."""
        results = []
        for step, roll in ((CartPoles._plain, _roll_plainly), (CartPoles._kernel, _roll_compiled)):
            env, random = type(self._env)(256), np.random.default_rng(0)
            env.state = random.uniform(-1, 1, (4, 256)) * [[3.0], [3.0], [0.3], [3.0]]
            env.steps = env.max_episode_steps - random.integers(1, 4, 256, np.int32)
            actions, seen = random.integers(2, size=(256, 4)), np.zeros((256, 4), np.float32)
            env.np_random, poles = random, CartPoles(env)
            first = seen, *step(poles, actions[:, 0].copy(), seen)
            results.append((*first, *roll(poles, actions, seen.copy())))
        return difference((*RESULTS, "first observation", *RESULTS), *results)

    def _kernel(self, actions: np.ndarray, observation: np.ndarray) -> Outcome:
        env, flags = self._env, np.zeros((3, len(actions)), np.bool_)
        _step(env.state, env.steps, actions, observation, flags, self._constants())
        return np.ones(len(actions), np.float32), flags[0], flags[1], flags[2]

    def _constants(self) -> tuple[float, ...]:
        env = self._env
        masses = env.masspole, env.total_mass, env.length, env.gravity, env.force_mag
        limits = env.x_threshold, env.theta_threshold_radians, env.max_episode_steps
        return tuple(map(float, (env.tau, *masses, *limits)))


def _roll_plainly(poles: CartPoles, actions: np.ndarray, seen: np.ndarray) -> Any:
    records = []
    for column in actions.T:
        before, outcome = seen.copy(), poles._plain(column, seen)
        records.append((before, seen.copy(), *outcome))
        poles.reset(outcome[1] | outcome[2], seen)
    return (np.stack(each, 1) for each in zip(*records, strict=True))


def _roll_compiled(poles: CartPoles, actions: np.ndarray, seen: np.ndarray) -> Any:
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
    policy = SimpleNamespace(function=function(lambda *_: None), context=0, actions=actions)
    return poles.rollout(policy, seen)


@compiled
def _step(
    state: np.ndarray, steps: np.ndarray, actions: np.ndarray, observation: np.ndarray,
    flags: np.ndarray, constants: tuple[float, ...],
) -> None:  # fmt: skip
    for i in range(len(steps)):
        if actions[i] != 0 and actions[i] != 1:
            raise ValueError("the action must be 0 or 1")
        flags[0, i], flags[1, i] = _move(state, steps, i, actions[i], constants)
        for k in range(4):
            observation[i, k] = state[k, i]


@compiled
def _roll(
    state: np.ndarray, steps: np.ndarray, observation: np.ndarray, seen: np.ndarray,
    flags: np.ndarray, act: Any, context: int, actions: np.ndarray,
    draw: Any, generator: int, low: float, high: float, constants: tuple[float, ...],
) -> None:  # fmt: skip
    ended = np.empty(len(steps), np.int64)
    for t in range(actions.shape[1]):
        act(context, t, observation.ctypes.data)
        count = 0
        for i in range(len(steps)):
            terminated, truncated = _move(state, steps, i, actions[i, t], constants)
            for k in range(4):
                seen[0, i, t, k] = observation[i, k]
                seen[1, i, t, k] = observation[i, k] = state[k, i]
            if terminated or truncated:
                flags[0, i, t], flags[1, i, t] = terminated, truncated
                ended[count], steps[i], count = i, 0, count + 1
        for k in range(4):  # in the order of `reset`'s draws
            for n in range(count):
                observation[ended[n], k] = state[k, ended[n]] = low + (high - low) * draw(generator)


@kernel_part
def _move(
    state: np.ndarray, steps: np.ndarray, i: int, action: int, constants: tuple[float, ...]
) -> tuple[bool, bool]:
    """One Euler step (Barto et al. 1983). Returns whether it terminates, and is truncated."""
    dt, pole, mass, length, gravity, push, farthest, steepest, time_limit = constants
    sin, cos, spin = math.sin(state[2, i]), math.cos(state[2, i]), state[3, i]
    drive = ((push if action else -push) + pole * length * spin**2 * sin) / mass
    tilting = (gravity * sin - cos * drive) / (length * (4 / 3 - pole * cos**2 / mass))
    rates = state[1, i], drive - pole * length * tilting * cos / mass, spin, tilting
    for k in range(4):
        state[k, i] += dt * rates[k]
    steps[i] += 1
    return abs(state[0, i]) > farthest or abs(state[2, i]) > steepest, steps[i] >= time_limit
