"""TorchRL's `Collector`, which takes any env and any policy."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.collectors import Collector
from torchrl.envs import EnvBase, InitTracker, TransformedEnv
from torchrl.modules.utils import get_primers_from_module

from .base import RawPolicy, Rollouts, saves_state


def prepared(env: EnvBase, policy: Any) -> EnvBase:
    """`env` with the tracker and primers that a recurrent policy needs and it lacks."""
    if "is_init" not in getattr(policy, "in_keys", ()):
        return env
    known = {*env.full_observation_spec.keys(True, True), *env.full_state_spec.keys(True, True)}
    primer: Any = get_primers_from_module(policy, warn=False)
    primers = [] if primer is None else list(getattr(primer, "transforms", [primer]))
    missing = [p.clone() for p in primers if not set(p.primers.keys(True, True)) <= known]
    if "is_init" not in known:
        missing.insert(0, InitTracker())
    for transform in missing:
        env = TransformedEnv(env, transform)
    return env


def version_options(collector_class: type) -> dict[str, Any]:
    """Newer releases offer to add recurrent transforms, and warn unless told either way."""
    name = "auto_register_policy_transforms"
    known = any(name in inspect.signature(c.__init__).parameters for c in collector_class.__mro__)
    return {name: False} if known else {}


class _Borrowing(Collector):
    def shutdown(self, *_: Any, **__: Any) -> None:
        """`Collector` would close the caller's env after an error, or on being discarded."""


class StockRollouts(Rollouts):
    """Runs in this process, on the learner's own module, so there are no weights to send."""

    def __init__(self, env: EnvBase, policy: Any, steps: int) -> None:
        self._env, self._policy = env, policy
        self._collector: Any = _Borrowing(
            prepared(env, policy),
            policy,
            frames_per_batch=steps * env.batch_size.numel(),
            total_frames=-1,
            use_buffers=False,  # buffers would fix the shape of the recurrent state
            **version_options(Collector),
        )

    def collect(self) -> TensorDictBase:
        if isinstance(self._policy, RawPolicy):
            # Units removed behind the trainer's back leave no way to tell which state stays.
            for key, zeros in self._policy.initial_state(1).items():
                if key in self._carried and self._carried[key].shape[-1] != zeros.shape[-1]:
                    self._carried.exclude(key, ("next", key), inplace=True)
        # An iterator that has been interrupted yields nothing more, so each batch has its own.
        batch = next(iter(self._collector))
        return batch.to(next(self._policy.parameters()).device)

    def keep_units(self, kept: Mapping[str, Tensor]) -> None:
        for key, units in kept.items():
            self._carried.pop(("next", key), None)
            if key in self._carried:
                state = self._carried.pop(key)
                self._carried[key] = state.index_select(-1, units.to(state.device))

    def state_dict(self) -> dict[str, Any]:
        if not saves_state(self._env):
            return {}
        wanted = {*self._env.observation_spec.keys(), *self._policy.in_keys}
        return {
            "env": self._env.state_dict(),
            "entries": {k: v.clone() for k, v in self._carried.items() if k in wanted},
            "episode_ids": self._carried["collector", "traj_ids"].clone(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state:
            self._env.load_state_dict(state["env"])
            ids = self._carried["collector", "traj_ids"] = state["episode_ids"].to(self._env.device)
            self._collector._traj_pool._traj_id.copy_(ids.max() + 1)
            with torch.no_grad():
                for key, value in state["entries"].items():
                    self._carried.pop(key, None)
                    self._carried[key] = value.to(self._env.device, copy=True)

    @property
    def _carried(self) -> Any:
        """The observations and recurrent state from which the next step starts."""
        return self._collector._carrier
