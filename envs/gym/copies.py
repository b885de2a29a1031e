"""Steps many copies of a Gymnasium task, and resets only those that are asked for.

Gymnasium's vector envs restart a finished copy on its next step, which puts a transition between
two episodes into the data. The classes here never do.
"""

from abc import ABC, abstractmethod
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Outcome = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
RESULTS = "observation", "reward", "terminated", "truncated", "success"  # an Outcome is the last 4


class Copies(ABC):
    steps_taken = 0  # counted here, as setting an attribute on a TorchRL env is slow

    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        if not observation_space.is_np_flattenable:
            raise ValueError(f"observations must have a fixed size, not {observation_space}")
        self.observation_space, self.action_space = observation_space, action_space
        self._is_array = isinstance(observation_space, spaces.Box) and observation_space.shape != ()
        flat = (spaces.flatdim(observation_space),)
        self.observation_shape = tuple(observation_space.shape or ()) if self._is_array else flat
        self.reports_success = False
        self.seeds: list[Any] = []  # one for each copy, used up by its next reset
        self.active: int | None = None  # the copy last called, unless they all run as one

    @abstractmethod
    def reset(self, which: np.ndarray, observation: np.ndarray) -> None:
        """Restart the chosen copies, and write their rows of `observation`."""

    @abstractmethod
    def step(self, actions: np.ndarray, observation: np.ndarray) -> Outcome: ...

    @abstractmethod
    def close(self) -> None: ...


class Separate(Copies):
    def __init__(self, envs: list[gym.Env]) -> None:
        super().__init__(envs[0].observation_space, envs[0].action_space)
        self._envs = envs

    def reset(self, which: np.ndarray, observation: np.ndarray) -> None:
        for index in np.flatnonzero(which):
            self.active = int(index)
            seed, self.seeds[index] = self.seeds[index], None
            observation[index] = self._as_array(self._envs[index].reset(seed=seed)[0])

    def step(self, actions: np.ndarray, observation: np.ndarray) -> Outcome:
        reward = np.empty(len(self._envs), np.float32)
        terminated, truncated, success = np.zeros((3, len(self._envs)), bool)
        for i, env in enumerate(self._envs):
            self.active = i
            seen, reward[i], terminated[i], truncated[i], info = env.step(actions[i])
            observation[i] = self._as_array(seen)
            if "is_success" in info:
                self.reports_success, success[i] = True, info["is_success"]
        return reward, terminated, truncated, success

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _as_array(self, seen: Any) -> Any:
        return seen if self._is_array else spaces.flatten(self.observation_space, seen)


class Native(Copies):
    """A task that Gymnasium vectorises itself."""

    def __init__(self, env: Any) -> None:
        super().__init__(env.single_observation_space, env.single_action_space)
        self._env = env

    def reset(self, which: np.ndarray, observation: np.ndarray) -> None:
        if which.all():
            seed, self.seeds[0] = self.seeds[0], None
            observation[:] = self._env.reset(seed=seed)[0]
        else:
            observation[which] = self._env.reset(options={"reset_mask": which})[0][which]

    def step(self, actions: np.ndarray, observation: np.ndarray) -> Outcome:
        observation[:], reward, terminated, truncated, info = self._env.step(actions)
        self.reports_success |= "is_success" in info
        success = np.array(info.get("is_success", np.zeros_like(terminated)), bool)
        return np.array(reward, np.float32), np.array(terminated), np.array(truncated), success

    def close(self) -> None:
        self._env.close()
