"""Any Gymnasium task as a batched TorchRL env."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode
from torch import Tensor
from torchrl.data import Bounded, Categorical, TensorSpec

from ..base import BatchedEnv, Tensors
from .cartpole import CartPoles
from .copies import Copies, Native, Separate
from .locomotion import Locomotion

Arrays = dict[str, np.ndarray]

_EVALUATION_EPISODES = 20
# Keeps evaluation episodes apart from those of a training run with the same seed.
_EVALUATION_SEED = 1_000_003


class GymEnv(BatchedEnv):
    """`num_envs` copies of the Gymnasium task `id`, with `settings` passed to its constructor.

    Box observations keep their shape. Discrete, Tuple and Dict ones become one vector, with
    discrete parts one-hot. Continuous actions are clipped to their bounds. `success` repeats the
    `is_success` entry of the step's info.
    """

    def __init__(
        self,
        id: str,
        *,
        num_envs: int = 1,
        seed: int | None = None,
        device: torch.device | str = "cpu",
        **settings: Any,
    ) -> None:
        count = max(num_envs, 1) if isinstance(num_envs, int) else 1  # the base class refuses those
        try:
            copies, registration = make_copies(id, count, settings)
        except (gym.error.Error, ImportError, TypeError) as error:
            raise ValueError(f"Gymnasium can't make {id!r}: {error}") from None
        actions = _action_spec(copies.action_space)
        super().__init__(num_envs, copies.observation_shape, actions, ("success",), device)
        self.id, self._registration, self._settings = id, registration, settings
        self._copies, self._on_cpu = copies, torch.device(device).type == "cpu"
        self._observation = np.zeros((num_envs, *copies.observation_shape), np.float32)
        self._set_seed(seed)

    @property
    def defines_success(self) -> bool:
        """Whether the task has reported `is_success` so far."""
        return self._copies.reports_success

    def raw_reset(self, which: Tensor | None = None) -> Tensors:
        chosen = np.ones((self.num_envs, 1), bool) if which is None else which.cpu().numpy()
        return self._tensors(self.array_reset(chosen))

    def raw_step(self, action: Tensor) -> Tensors:
        return self._tensors(self.array_step(action.numpy(force=True)))

    def array_reset(self, which: np.ndarray) -> Arrays:
        """`raw_reset` on NumPy arrays."""
        if np.count_nonzero(which):
            try:
                self._copies.reset(which[:, 0].copy(), self._observation)
            except Exception as error:
                raise self._failure(error, "resetting before") from error
        flags = {"is_init": which.copy(), "success": np.zeros(which.shape, bool)}
        return {**flags, "observation": self._observation.copy()}

    def array_step(self, values: np.ndarray) -> Arrays:
        """`raw_step` on NumPy arrays."""
        space = self._copies.action_space
        if isinstance(space, spaces.Box):
            values = values.reshape(-1, *space.shape).astype(space.dtype)
            values = np.minimum(np.maximum(values, space.low), space.high)
        elif isinstance(space, spaces.Discrete):
            if values.shape != (self.num_envs,):
                raise ValueError(
                    f"{self.id} takes the index of one action for each copy, not an array of shape "
                    f"{values.shape}. Use a Categorical distribution, not a one-hot one"
                )
            values = values + space.start
        try:
            reward, terminated, truncated, success = self._copies.step(values, self._observation)
        except Exception as error:
            raise self._failure(error, "at") from error
        self._copies.steps_taken += 1
        return {
            "is_init": np.zeros((self.num_envs, 1), bool),
            "success": success[:, None],
            "reward": reward[:, None],
            "terminated": terminated[:, None],
            "truncated": truncated[:, None],
            "observation": self._observation.copy(),
        }

    def replica(self, num_envs: int, seed: int) -> Self:
        return self.replicate(num_envs, seed)

    @property
    def replicate(self) -> Callable[[int, int], Self]:
        """`replica` as a function that pickles without the running copies."""
        options = {"device": self.device or "cpu", **self._settings}
        return partial(_replica, type(self), self.id, self._registration, options)

    def for_evaluation(self, episodes: int | None = None, seed: int = 0) -> Self:
        count = _EVALUATION_EPISODES if episodes is None else episodes
        return self.replica(count, seed + _EVALUATION_SEED)

    def close(self, *, raise_if_closed: bool = True) -> None:
        self._copies.close()
        super().close(raise_if_closed=raise_if_closed)

    def _set_seed(self, seed: int | None) -> None:
        # Consecutive seeds would give two runs most of the same episodes.
        self._copies.seeds = np.random.SeedSequence(seed).generate_state(self.num_envs).tolist()

    def _failure(self, error: Exception, when: str) -> RuntimeError:
        copy = "" if self._copies.active is None else f" in copy {self._copies.active}"
        step = f"{when} step {self._copies.steps_taken}"
        return RuntimeError(f"{self.id} raised {type(error).__name__}{copy}, {step}: {error}")

    def _tensors(self, arrays: Arrays) -> Tensors:
        entries = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return entries if self._on_cpu else {k: v.to(self.device) for k, v in entries.items()}


def make_copies(id: str, count: int, settings: dict[str, Any]) -> tuple[Copies, EnvSpec]:
    """The copies in their fastest form, and the registration that `id` stands for."""
    first = gym.make(id, **settings)
    spec = gym.spec(first.unwrapped.spec.id)  # pyright: ignore[reportOptionalMemberAccess]
    if spec.vector_entry_point is not None and isinstance(first.observation_space, spaces.Box):
        # It may lack a setting or a wrapper that single copies take.
        with suppress(gym.error.Error, TypeError):
            native = gym.make_vec(spec.id, count, "vector_entry_point", **settings)
            is_cartpole = type(native) is CartPoleVectorEnv and not native._sutton_barto_reward
            if is_cartpole or native.metadata.get("autoreset_mode") == AutoresetMode.DISABLED:
                first.close()  # Gymnasium's own vector env can reset chosen copies
                return (CartPoles if is_cartpole else Native)(native), spec
            native.close()
    envs = [first, *(gym.make(id, **settings) for _ in range(count - 1))]
    return (Locomotion if Locomotion.serves(first) else Separate)(envs), spec


def _replica(kind: Any, id: str, spec: EnvSpec, options: Any, num_envs: int, seed: int) -> Any:
    # Another process knows nothing of what the user's script registered.
    if ":" not in id:
        gym.registry.setdefault(spec.id, spec)
    return kind(id, num_envs=num_envs, seed=seed, **options)


def _action_spec(space: gym.Space) -> TensorSpec:
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n))
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        low, high = (torch.tensor(limit.ravel()).float() for limit in (space.low, space.high))
        return Bounded(low, high, low.shape, dtype=torch.float32)
    raise ValueError(f"actions must be Discrete or a Box of floats, not {space}")
