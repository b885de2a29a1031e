"""TorchRL's batches, without a TensorDict or a distribution object at every step."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from .base import RawEnv, RawPolicy, Rollouts, Tensors, saves_state


class FastRollouts(Rollouts):
    """Gives the batches of TorchRL's `Collector`, from the same random draws.

    On a GPU the host never reads a value, so it never waits.
    """

    def __init__(self, env: Any, policy: Any, steps: int) -> None:
        self._env, self._policy, self._steps = env, policy, steps
        self._now: Tensors = env.raw_reset()
        envs, device = env.batch_size[0], self._now["observation"].device
        self._state: Tensors = policy.initial_state(envs)
        self._episode_ids = torch.arange(envs, device=device)

    @staticmethod
    def serves(env: Any, policy: Any) -> bool:
        """Wrappers pass attributes through, and subclasses and hooks may change a call."""
        return (
            _owns(env, "raw_step", "_step", "_reset", "step", "reset")
            and _owns(policy, "stepper", "forward")
            and isinstance(env, RawEnv)
            and isinstance(policy, RawPolicy)
            and env.device == next(policy.parameters()).device  # pyright: ignore[reportAttributeAccessIssue]
            and not (policy._forward_hooks or policy._forward_pre_hooks)  # pyright: ignore[reportAttributeAccessIssue]
        )

    @torch.no_grad()
    def collect(self) -> TensorDictBase:
        has_arrays = _owns(self._env, "array_step", "raw_step", "raw_reset") and _owns(
            self._policy, "array_stepper", "stepper"
        )
        act = self._policy.array_stepper() if has_arrays else None
        return self._batch(*(self._on_tensors() if act is None else self._on_arrays(act)))

    def _on_arrays(self, act: Any) -> tuple[Tensors, Tensors]:
        """For an env and a feed-forward policy that both work in NumPy."""
        env, before, after = self._env, [], []
        now = {key: value.numpy() for key, value in self._now.items()}
        for _ in range(self._steps):
            action, outputs = act(now["observation"])
            following = env.array_step(action)
            before.append({**now, "action": action, "outputs": outputs})
            after.append(following)
            if np.count_nonzero(done := following["terminated"] | following["truncated"]):
                now = env.array_reset(done)
            else:
                now = {key: following[key] for key in now}
        self._now = {key: torch.from_numpy(value) for key, value in now.items()}
        return _stacked(before), _stacked(after)

    def _on_tensors(self) -> tuple[Tensors, Tensors]:
        env, act, now = self._env, self._policy.stepper(), self._now
        # Units removed behind the trainer's back leave no way to tell which state stays.
        state = {
            key: self._state[key] if self._state[key].shape == zeros.shape else zeros
            for key, zeros in self._policy.initial_state(len(self._episode_ids)).items()
        }
        before, after = [], []
        for _ in range(self._steps):
            action, outputs, next_state = act(now["observation"], state)
            following = env.raw_step(action)
            ends = following["terminated"], following["truncated"]
            before.append({**now, **state, "action": action, "outputs": outputs})
            after.append({**following, **next_state})
            if ends[0].is_cpu and not any(np.count_nonzero(end.numpy()) for end in ends):
                now, state = {key: following[key] for key in now}, next_state
            else:
                now = env.raw_reset(done := ends[0] | ends[1])
                state = {key: _cleared(value, done) for key, value in next_state.items()}
        self._now, self._state = now, state
        return _stacked(before), _stacked(after)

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

    def _batch(self, before: Tensors, after: Tensors) -> TensorDictBase:
        done = after["done"] = after["terminated"] | after["truncated"]
        before.update(self._policy.policy_entries(before.pop("outputs"), before["action"]))
        before.update({key: torch.zeros_like(done) for key in ("done", "terminated", "truncated")})
        ids, self._episode_ids = _number_episodes(self._episode_ids, done[..., 0])
        entries: dict[str, Any] = {**before, "next": after, "collector": {"traj_ids": ids}}
        return TensorDict(entries, ids.shape, device=ids.device).refine_names(None, "time")


def _owns(instance: object, raw: str, *ordinary: str) -> bool:
    """Whether the class that has `raw` is not followed by one that overrides the ordinary route."""
    for kind in type(instance).__mro__:
        if raw in vars(kind):
            return True
        if any(name in vars(kind) for name in ordinary):
            return False
    return False


def _stacked(records: list[dict[str, Any]]) -> Tensors:
    """Tensors or arrays of each step, as [env, time, ...]."""

    def joined(parts: list[Any]) -> Tensor:
        # Along the first axis it is a plain copy, several times as fast as stacking.
        is_tensor = isinstance(parts[0], Tensor)
        whole = torch.cat(parts) if is_tensor else torch.from_numpy(np.concatenate(parts))
        return whole.unflatten(0, (len(parts), -1)).transpose(0, 1).contiguous()

    return {key: joined([record[key] for record in records]) for key in records[0]}


def _cleared(state: Tensor, done: Tensor) -> Tensor:
    return state * ~done.view(-1, *[1] * (state.ndim - 1))


def _number_episodes(current: Tensor, done: Tensor) -> tuple[Tensor, Tensor]:
    """Each step's episode id, and each env's afterwards. New ids go by time, then by env."""
    fresh = current.max() + done.T.flatten().cumsum(0).view(done.shape[::-1]).T
    ids = torch.cat([current.unsqueeze(1), torch.where(done, fresh, -1)], 1).cummax(1).values
    return ids[:, :-1].contiguous(), ids[:, -1].contiguous()
