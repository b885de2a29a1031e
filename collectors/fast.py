"""TorchRL's batches, from a loop that steps an env on raw tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type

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
    def obstacle(env: Any, policy: Any) -> str | None:
        """Wrappers pass attributes through, and a subclass may change what a call does."""
        if not (
            _owns(env, "raw_step", "_step", "_reset", "step", "reset") and isinstance(env, RawEnv)
        ):
            return f"the env is a {type(env).__name__}, which steps only on TensorDicts"
        if not (_owns(policy, "shortcut", "forward") and isinstance(policy, RawPolicy)):
            return f"the actor is a {type(policy).__name__}, and not a built-in one"
        if env.device != next(policy.parameters()).device:  # pyright: ignore[reportAttributeAccessIssue]
            return "the env and the actor are on different devices"
        return None

    @torch.no_grad()
    @set_exploration_type(ExplorationType.RANDOM)
    def collect(self) -> TensorDictBase:
        act, on_arrays = self._policy.shortcut() or (None, False)
        step, reset = (
            _on_arrays(self._env) if on_arrays else (self._env.raw_step, self._env.raw_reset)
        )
        # Units removed behind the trainer's back leave no way to tell which state stays.
        state: Any = {
            key: self._state[key] if self._state[key].shape == zeros.shape else zeros
            for key, zeros in self._policy.initial_state(len(self._episode_ids)).items()
        }
        now, state = map(_arrays, (self._now, state)) if on_arrays else (self._now, state)
        before, after, is_on_host = [], [], self._episode_ids.is_cpu
        for _ in range(self._steps):
            if act is None:
                written, next_state = self._call_policy(now, state)
            else:
                action, outputs, next_state = act(now["observation"], state)
                written = {**now, **state, "action": action, "outputs": outputs}
            following: Any = step(written["action"])
            before.append(written)
            after.append({**following, **next_state})
            done = following["terminated"] | following["truncated"]
            if is_on_host and not np.count_nonzero(done if on_arrays else done.numpy()):
                now, state = {key: following[key] for key in now}, next_state
            else:
                now = reset(done)
                state = {key: _cleared(value, done) for key, value in next_state.items()}
        self._now, self._state = ({k: _tensor(v) for k, v in d.items()} for d in (now, state))
        return self._batch(_stacked(before), _stacked(after))

    def _call_policy(self, now: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        ids = self._episode_ids
        written = self._policy(TensorDict({**now, **state}, ids.shape, device=ids.device))
        next_state = {key: written["next", key] for key in state}
        return dict(
            written.exclude("next").items(include_nested=True, leaves_only=True)
        ), next_state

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
        if "action_log_prob" not in before:
            before.update(self._policy.policy_entries(before.pop("outputs"), before["action"]))
        before.update({key: torch.zeros_like(done) for key in ("done", "terminated", "truncated")})
        ids, self._episode_ids = _number_episodes(self._episode_ids, done[..., 0])
        entries: dict[str, Any] = {**before, "next": after, "collector": {"traj_ids": ids}}
        return TensorDict(entries, ids.shape, device=ids.device).refine_names(None, "time")


def _owns(instance: object, raw: str, *ordinary: str) -> bool:
    """Whether the class that has `raw` is not followed by one that overrides the ordinary route."""
    for kind in (instance, *type(instance).__mro__):
        if raw in vars(kind):
            return True
        if any(name in vars(kind) for name in ordinary):
            return False
    return False


def _on_arrays(env: Any) -> tuple[Any, Any]:
    """The env's step and reset, for NumPy arrays."""
    if _owns(env, "array_step", "raw_step", "raw_reset"):
        return env.array_step, env.array_reset
    return (
        lambda action: _arrays(env.raw_step(torch.from_numpy(action))),
        lambda which: _arrays(env.raw_reset(torch.from_numpy(which))),
    )


def _arrays(entries: Tensors) -> dict[str, Any]:
    return {key: value.numpy(force=True) for key, value in entries.items()}


def _tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.from_numpy(value)


def _stacked(records: list[dict[str, Any]]) -> Tensors:
    """Tensors or arrays of each step, as [env, time, ...]."""

    def joined(parts: list[Any]) -> Tensor:
        # Along the first axis it is a plain copy, several times as fast as stacking.
        is_tensor = isinstance(parts[0], Tensor)
        whole = torch.cat(parts) if is_tensor else torch.from_numpy(np.concatenate(parts))
        return whole.unflatten(0, (len(parts), -1)).transpose(0, 1).contiguous()

    return {key: joined([record[key] for record in records]) for key in records[0]}


def _cleared(state: Any, done: Any) -> Any:
    return state * ~done.reshape(-1, *[1] * (state.ndim - 1))


def _number_episodes(current: Tensor, done: Tensor) -> tuple[Tensor, Tensor]:
    """Each step's episode id, and each env's afterwards. New ids go by time, then by env."""
    fresh = current.max() + done.T.flatten().cumsum(0).view(done.shape[::-1]).T
    ids = torch.cat([current.unsqueeze(1), torch.where(done, fresh, -1)], 1).cummax(1).values
    return ids[:, :-1].contiguous(), ids[:, -1].contiguous()
