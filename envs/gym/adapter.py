"""Any Gymnasium task as a batched TorchRL env."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode
from tensordict import NestedKey
from torch import Tensor
from torchrl.data import Binary

from ..base import BatchedEnv, Tensors, checked_count
from ..recipe import EVALUATION_EPISODES, EVALUATION_SEED, Recipe
from .actions import Actions
from .cartpole import CartPoles
from .copies import Copies, Native, Separate
from .locomotion import Locomotion
from .masks import Masks, reset_early
from .observations import Misfit, Observations

Arrays = dict[NestedKey, np.ndarray]

_CHECKER = "disable_env_checker"
_NEVER = 2**31 - 1  # the longest time limit that a vector env's int32 step count can reach


class GymEnv(BatchedEnv):
    """`num_envs` copies of a Gymnasium env.

    `observation` is a Box in its own shape, or any other space as one vector with discrete parts
    one-hot. The leaves of a Dict or Tuple are entries too. Real actions are clipped to their
    bounds. `success` repeats the `is_success` entry of the step's info.
    """

    def __init__(
        self, recipe: Recipe, copies: Copies, num_envs: int, device: Any, registration: Any
    ) -> None:
        name, masks = recipe.name, copies.masks
        actions = Actions(copies.action_space, num_envs, name)
        seen = Observations(copies.observation_space, num_envs, name, masks and masks.path)
        specs = dict(seen.specs)
        if masks:
            specs["action_mask"] = Binary(masks.rows.shape[1], dtype=torch.bool)
        super().__init__(num_envs, specs, actions.spec, ("success",), device)
        self.id, self.observation_entries = name, seen.names
        self._recipe, self._registration = recipe, registration
        self._copies, self._on_cpu = copies, device.type == "cpu"
        self._actions, self._seen, self._masks = actions, seen, masks
        self._rows: Any = seen if type(copies) is Separate else seen.array

    @classmethod
    def make(
        cls, recipe: Recipe, num_envs: int, seed: int | None, device: Any, first: Any = None
    ) -> Self:
        """`first` is a copy that has been built already."""
        first = recipe.make() if first is None else first
        copies = make_copies(recipe, checked_count(num_envs), first)
        copies.seed(seed, num_envs)
        if recipe.action_mask and isinstance(copies, Separate):
            try:
                copies.find_masks(recipe.name)
            except Exception as error:
                raise _failure(recipe.name, copies, error, "resetting before") from error
        return cls(recipe, copies, num_envs, device, _registration(recipe, first))

    @property
    def defines_success(self) -> bool:
        """Whether the task has reported `is_success` so far."""
        return self._copies.reports_success

    def raw_reset(self, which: Tensor | None = None) -> Tensors:
        chosen = np.ones((self.num_envs, 1), bool) if which is None else which.cpu().numpy()
        return self._tensors(self.array_reset(chosen))

    def raw_step(self, action: Tensor | Tensors) -> Tensors:
        if isinstance(action, Tensor):
            return self._tensors(self.array_step(action.numpy(force=True)))
        return self._tensors(self.array_step({k: v.numpy(force=True) for k, v in action.items()}))

    def array_reset(self, which: np.ndarray) -> Arrays:
        """`raw_reset` on NumPy arrays."""
        if np.count_nonzero(which):
            try:
                self._copies.reset(which[:, 0].copy(), self._rows)
            except Exception as error:
                raise _failure(self.id, self._copies, error, "resetting before") from error
        return self._entries(which.copy(), np.zeros(which.shape, bool))

    def array_step(self, values: np.ndarray | Arrays) -> Arrays:
        """`raw_step` on NumPy arrays."""
        actions = self._actions.decode(values)
        try:
            reward, terminated, truncated, success = self._copies.step(actions, self._rows)
        except Exception as error:
            raise _failure(self.id, self._copies, error, "at") from error
        self._copies.steps_taken += 1
        entries = self._entries(np.zeros((self.num_envs, 1), bool), success[:, None])
        entries["reward"] = reward[:, None]
        entries["terminated"], entries["truncated"] = terminated[:, None], truncated[:, None]
        return entries

    def array_rollout(self, now: Arrays, steps: int, compile_policy: Any) -> Any:
        """Many steps and resets as one compiled call, or None. `RawEnv` gives the terms."""
        copies = self._copies
        if not (isinstance(copies, CartPoles) and copies.can_roll()):
            return None
        if (policy := compile_policy("observation", 4, 2, self.num_envs, steps)) is None:
            return None
        self._rows[:] = now["observation"]
        first, second, *outcome = copies.rollout(policy, self._rows)
        copies.steps_taken += steps
        names = "reward", "terminated", "truncated", "success"
        after = {name: values[..., None] for name, values in zip(names, outcome, strict=True)}
        done = after["terminated"] | after["truncated"]
        is_init = np.concatenate([now["is_init"][:, None], done[:, :-1]], 1)
        before = {"observation": first, "is_init": is_init, "success": np.zeros_like(done)}
        after |= {"observation": second, "is_init": np.zeros_like(done)}
        last = self._entries(done[:, -1].copy(), np.zeros((self.num_envs, 1), bool))
        return before | policy.written, after, last

    def replica(self, num_envs: int, seed: int) -> Self:
        return self.replicate(num_envs, seed)

    @property
    def replicate(self) -> Callable[[int, int], Self]:
        """`replica` as a function that pickles without the running copies."""
        return partial(_replica, type(self), self._recipe, self._registration, self.device)

    def for_evaluation(self, episodes: int | None = None, seed: int = 0) -> Self:
        count = EVALUATION_EPISODES if episodes is None else episodes
        return self.replica(count, seed + EVALUATION_SEED)

    def close(self, *, raise_if_closed: bool = True) -> None:
        self._copies.close()
        super().close(raise_if_closed=raise_if_closed)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_settings" in state:  # pickled by version 0.1.0
            recipe = Recipe(state["id"], state["_settings"], action_mask=False)
            parts = (state[name] for name in ("_copies", "num_envs", "_device", "_registration"))
            env = GymEnv(recipe, *parts)
            if env._seen.array is not None:
                env._seen.array[:] = state["_observation"]
            state = vars(env)
        super().__setstate__(state)

    def _set_seed(self, seed: int | None) -> None:
        self._copies.seed(seed, self.num_envs)

    def _entries(self, is_init: np.ndarray, success: np.ndarray) -> Arrays:
        entries = self._seen.entries()
        entries["is_init"], entries["success"] = is_init, success
        if self._masks:
            entries["action_mask"] = self._masks.rows.copy()
        return entries

    def _tensors(self, arrays: Arrays) -> Tensors:
        entries = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return entries if self._on_cpu else {k: v.to(self.device) for k, v in entries.items()}


def make_copies(recipe: Recipe, count: int, first: Any = None) -> Copies:
    """The copies in their fastest form."""
    first = recipe.make() if first is None else first
    if not isinstance(recipe.source, str) or recipe.wrappers:
        return Separate(recipe.copies(first, count))
    if native := _native(first, count, recipe.settings):
        is_masked = Masks.are_given(first, lambda: reset_early(first, 0)[0][1])
        first.close()
        if not (is_masked and recipe.action_mask):
            return native
        native.close()
        first = recipe.make()
    return (Locomotion if Locomotion.serves(first) else Separate)(recipe.copies(first, count))


def _native(single: gym.Env, count: int, settings: dict[str, Any]) -> Native | None:
    """Gymnasium's own vector env, if it does what `single` does and can reset chosen copies."""
    spec, seen = single.spec, single.observation_space
    if spec is None or spec.vector_entry_point is None or spec.additional_wrappers:
        return None
    is_plain = isinstance(single.action_space, spaces.Discrete) or single.action_space.shape
    if not (isinstance(seen, spaces.Box) and seen.shape and is_plain) or single.render_mode:
        return None
    # `make` reads these two itself, while `make_vec` hands them to the env unread.
    options = {k: v for k, v in settings.items() if k not in ("max_episode_steps", _CHECKER)}
    is_cartpole = type(single.unwrapped) is CartPoleEnv
    if spec.max_episode_steps or is_cartpole:
        options["max_episode_steps"] = min(spec.max_episode_steps or _NEVER, _NEVER)
    elif settings.get("max_episode_steps") == -1:
        return None
    with suppress(gym.error.Error, TypeError):  # it may lack a setting that single copies take
        native = gym.make_vec(spec.id, count, "vector_entry_point", **options)
        if is_cartpole and type(native) is CartPoleVectorEnv and not native._sutton_barto_reward:
            return CartPoles(native)
        if native.metadata.get("autoreset_mode") == AutoresetMode.DISABLED:
            return Native(native)
        native.close()
    return None


def _failure(env: str, copies: Copies, error: Exception, when: str) -> RuntimeError:
    copy = "" if copies.active is None else f" in copy {copies.active}"
    place = f"{copy}, {when} step {copies.steps_taken}"
    if isinstance(error, Misfit):
        return RuntimeError(f"{env}{place}, returned {error}")
    return RuntimeError(f"{env} raised {type(error).__name__}{place}: {error}")


def _registration(recipe: Recipe, env: gym.Env) -> EnvSpec | None:
    if not isinstance(recipe.source, str) or ":" in recipe.source:
        return None
    spec = env.unwrapped.spec  # it has the full id, if the version was left out
    return gym.registry.get(spec.id if spec else recipe.name)


def _replica(kind: Any, recipe: Recipe, spec: Any, device: Any, num_envs: int, seed: int) -> Any:
    if spec is not None:  # another process knows nothing of what the user's script registered
        gym.registry.setdefault(spec.id, spec)
    return kind.make(recipe, num_envs, seed, device)
