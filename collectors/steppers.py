"""One step of a policy and a raw env, on tensors or on NumPy arrays."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from .base import Entries, Shortcut, Tensors
from .fitting import from_start


class Called:
    """Stands in for a shortcut by calling the policy itself."""

    on_arrays = False
    compiled: Any = None

    def __init__(self, policy: Any, env: Any) -> None:
        self._policy, self._shape, self._device = policy, env.batch_size, env.device
        self._action_keys = set(env.action_keys)
        # TorchRL leaves what a policy wrote in place, and exploration modules count on that.
        self._left: Tensors = {}

    def act(self, now: Entries, state: Entries) -> tuple[Entries, Entries]:
        given = now | state
        result = self._policy(TensorDict(self._left | given, self._shape, device=self._device))
        following = {key: result["next", key] for key in state}
        written = dict((result.exclude("next") if state else result).items(True, True))
        self._left = {k: written[k] for k in written.keys() - given.keys() - self._action_keys}
        return {k: v for k, v in written.items() if not _is_private(k)}, following

    def complete(self, steps: Tensors) -> Tensors:
        return steps


class OnTensors:
    """Goes on from the observations `now` and the recurrent `state`, and restarts what ends."""

    def __init__(
        self, env: Any, acting: Shortcut, starts: Tensors, now: Tensors, state: Tensors
    ) -> None:
        self._act, self._keys = acting.act, env.action_keys
        self._step, self._reset = self._functions(env)
        self._starts, self._now, self._state = map(self._converted, (starts, now, state))

    def step(self) -> tuple[Entries, Entries]:
        """The entries of one step, and those under its `next`."""
        written, state = self._act(self._now, self._state)
        actions = {key: written[key] for key in self._keys}
        for key, start in self._starts.items():
            actions[key] = from_start(actions[key], start)
        is_nested = isinstance(self._keys[0], tuple)
        following = self._step(actions if is_nested else actions[self._keys[0]])
        before = self._now | self._state | written
        done = following["terminated"] | following["truncated"]
        if self._may_end(done):
            self._now = self._reset(done)
            self._state = {key: _cleared(value, done) for key, value in state.items()}
        else:
            self._now, self._state = {key: following[key] for key in self._now}, state
        return before, following | state

    def position(self) -> tuple[Tensors, Tensors]:
        """The observations and state from which the next step starts."""
        return _each(torch.as_tensor, self._now), _each(torch.as_tensor, self._state)

    def stacked(self, records: Any) -> Tensors:
        """The entries of each step, as [env, time, ...]."""
        # Joining along the first axis is a plain copy, several times as fast as stacking.
        stacked = {}
        for key in records[0]:
            whole = self._joined([record[key] for record in records])
            stacked[key] = whole.unflatten(0, (len(records), -1)).transpose(0, 1).contiguous()
        return stacked

    def _functions(self, env: Any) -> tuple[Any, Any]:
        return env.raw_step, env.raw_reset

    def _converted(self, entries: Tensors) -> Entries:
        return entries

    def _joined(self, parts: list[Any]) -> Tensor:
        return torch.cat(parts)

    def _may_end(self, done: Any) -> bool:
        return not done.is_cpu or bool(np.count_nonzero(done.numpy()))  # a GPU would have to wait


class OnArrays(OnTensors):
    def _functions(self, env: Any) -> tuple[Any, Any]:
        if owns(env, "array_step", "raw_step", "raw_reset"):
            return env.array_step, env.array_reset

        def on_arrays(raw: Any) -> Any:
            return lambda given: self._converted(raw(_each(torch.from_numpy, given)))

        return on_arrays(env.raw_step), on_arrays(env.raw_reset)

    def _converted(self, entries: Tensors) -> Entries:
        return {key: value.numpy(force=True) for key, value in entries.items()}

    def _joined(self, parts: list[Any]) -> Tensor:
        return torch.from_numpy(np.concatenate(parts))

    def _may_end(self, done: Any) -> bool:
        return bool(np.count_nonzero(done))


def owns(instance: object, raw: str, *ordinary: str) -> bool:
    """Whether the class that has `raw` is not followed by one that overrides the ordinary route."""
    for kind in (instance, *type(instance).__mro__):
        if raw in vars(kind):
            return True
        if any(name in vars(kind) for name in ordinary):
            return False
    return False


def _each(function: Any, values: Any) -> Any:
    is_dict = isinstance(values, dict)
    return {key: function(value) for key, value in values.items()} if is_dict else function(values)


def _cleared(state: Any, done: Any) -> Any:
    return state * ~done.reshape(-1, *[1] * (state.ndim - 1))


def _is_private(key: Any) -> bool:
    """TorchRL keeps these out of its batches."""
    return any(part.startswith("_") for part in ((key,) if isinstance(key, str) else key))
