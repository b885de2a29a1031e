"""TorchRL's batches, from a loop that steps an env on raw tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type

from .base import RawEnv, Rollouts, Shortcut, Tensors, find_shortcut, is_built_in, saves_state
from .fitting import first_choices, unwritten_actions
from .steppers import Called, OnArrays, OnTensors, owns


class FastRollouts(Rollouts):
    """Gives the batches of TorchRL's `Collector`, from the same random draws.

    On a GPU the host never reads a value, so it never waits.
    """

    def __init__(self, env: Any, policy: Any, steps: int) -> None:
        self._env, self._policy, self._steps = env, policy, steps
        self._now: Tensors = env.raw_reset()
        self._episode_ids = torch.arange(env.batch_size[0], device=env.device)
        self._state, self._called = self._initial_state(), Called(policy, env)
        self._starts = first_choices(env, policy)

    @staticmethod
    def obstacle(env: Any, policy: Any) -> str | None:
        """Wrappers pass attributes through, and a subclass may change what a call does."""
        if not (
            owns(env, "raw_step", "_step", "_reset", "step", "reset") and isinstance(env, RawEnv)
        ):
            return f"the env is a {type(env).__name__}, which steps only on TensorDicts"
        if not isinstance(policy, TensorDictModuleBase):
            return f"the actor is a {type(policy).__name__}, and not a TensorDict module"
        return _misfit(env, policy)

    @torch.no_grad()
    def collect(self) -> TensorDictBase:
        now = _assembled(self._now, self._episode_ids.shape)
        acting = find_shortcut.get()(self._policy, now) or self._called
        if whole := self._in_one_call(acting):
            before, after, self._now = whole
            return self._batch(acting.complete(before), after)
        return self._step_by_step(acting)

    @set_exploration_type(ExplorationType.RANDOM)
    def _step_by_step(self, acting: Shortcut) -> TensorDictBase:
        # Units removed behind the trainer's back leave no way to tell which state stays.
        state = {
            key: self._state[key] if self._state[key].shape == zeros.shape else zeros
            for key, zeros in self._initial_state().items()
        }
        kind = OnArrays if acting.on_arrays else OnTensors
        stepper = kind(self._env, acting, self._starts, self._now, state)
        before, after = zip(*(stepper.step() for _ in range(self._steps)), strict=True)
        self._now, self._state = stepper.position()
        return self._batch(acting.complete(stepper.stacked(before)), stepper.stacked(after))

    def keep_units(self, kept: Mapping[str, Tensor]) -> None:
        for key in kept.keys() & self._state.keys():
            self._state[key] = self._state[key].index_select(-1, kept[key])

    def state_dict(self) -> dict[str, Any]:
        if not saves_state(self._env):
            return {}
        return {
            "env": self._env.state_dict(),
            "entries": {**self._now, **self._state},
            "episode_ids": self._episode_ids,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state:
            device, entries = self._episode_ids.device, state["entries"]
            self._env.load_state_dict(state["env"])
            self._now = {key: entries[key].to(device) for key in self._now}
            self._state = {key: entries[key].to(device) for key in self._state}
            self._episode_ids = state["episode_ids"].to(device)

    def _in_one_call(self, acting: Shortcut) -> list[Tensors] | None:
        others = "array_step", "array_reset", "raw_step", "raw_reset"
        if acting.compiled is None or self._starts or not owns(self._env, "array_rollout", *others):
            return None
        now = {key: value.numpy() for key, value in self._now.items()}
        found = self._env.array_rollout(now, self._steps, acting.compiled)
        return found and [{k: torch.from_numpy(v) for k, v in each.items()} for each in found]

    def _initial_state(self) -> Tensors:
        envs = len(self._episode_ids)
        return self._policy.initial_state(envs) if is_built_in(self._policy) else {}

    def _batch(self, before: Tensors, after: Tensors) -> TensorDictBase:
        done = after["done"] = after["terminated"] | after["truncated"]
        before["done"], before["terminated"], before["truncated"] = done.new_zeros(3, *done.shape)
        ids, self._episode_ids = _number_episodes(self._episode_ids, done[..., 0])
        entries: dict[str, Any] = {**before, "next": after, "collector": {"traj_ids": ids}}
        return _assembled(entries, ids.shape, ids.device, [None, "time"])


def _assembled(entries: Any, shape: torch.Size, device: Any = None, names: Any = None) -> Any:
    """A TensorDict. Where it has no nested key, only the shapes are checked, which is quicker."""
    entries = {
        key: _assembled(value, shape, device, names) if type(value) is dict else value
        for key, value in entries.items()
    }
    fits = (
        type(key) is str and value.shape[: len(shape)] == shape and device in (None, value.device)
        for key, value in entries.items()
    )
    if all(fits):
        return TensorDict._new_unsafe(entries, shape, device, names and list(names), nested=False)
    return TensorDict(entries, shape, device=device, names=names)


def _misfit(env: Any, policy: Any) -> str | None:
    state = policy.initial_state(1) if is_built_in(policy) else {}
    given = {*env.observation_spec.keys(True), *state}
    carried = [key for key in policy.in_keys if key not in given]
    carried += [key for key in policy.out_keys if key[:1] == ("next",) and key[1] not in state]
    if carried:
        return f"the actor carries {carried[0]!r} from step to step"
    if any(weight.device != env.device for weight in policy.parameters()):
        return "the env and the actor are on different devices"
    return unwritten_actions(env, policy)


def _number_episodes(current: Tensor, done: Tensor) -> tuple[Tensor, Tensor]:
    """Each step's episode id, and each env's afterwards. New ids go by time, then by env."""
    if done.is_cpu:  # NumPy's calls cost less, and it need look only at the endings
        (steps, envs), now = done.numpy().T.nonzero(), current.numpy()
        ids = np.zeros((len(now), done.shape[1] + 1), np.int64)
        ids[:, 0], ids[envs, steps + 1] = now, now.max() + np.arange(1, len(envs) + 1)
        np.maximum.accumulate(ids, 1, out=ids)
        return torch.from_numpy(ids[:, :-1].copy()), torch.from_numpy(ids[:, -1].copy())
    fresh = current.max() + done.T.flatten().cumsum(0).view(done.shape[::-1]).T
    ids = torch.cat([current.unsqueeze(1), torch.where(done, fresh, -1)], 1).cummax(1).values
    return ids[:, :-1].contiguous(), ids[:, -1].contiguous()
