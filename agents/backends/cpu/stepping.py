"""One step of a small actor on NumPy arrays, since torch's calls cost more than the arithmetic."""

import math
from typing import Any

import numpy as np
import torch
from numpy import float32 as f32
from tensordict import TensorDict

from ...checks import check_observations
from ...networks.heads import IMPOSSIBLE
from ...networks.inputs import join, joined_shape
from ..cell import FixedCell
from .chain import aligned
from .choosing import CompiledPolicy, choose
from .dense import standardise_rows
from .flat import evaluator, memory_layers, scaling_of
from .launch import kernel
from .layout import Layout
from .native import address

Arrays = dict[Any, np.ndarray]


class ArrayStepper:
    """From the env's entries and the recurrent state, to actions, outputs and the next state."""

    def __init__(self, actor: Any, layout: Layout) -> None:
        self._actor, self._entries, self._scaling = actor, layout.entries, scaling_of(layout)
        self._family: Any = layout.family
        self._shape, first = joined_shape(layout.entries), layout.entries[0]
        self._only_key = first.key if first.shape == self._shape and not first.choices else None
        weights = [(w if m is None else w.where(m, 0.0)).detach() for w, m in layout.memory]
        self._layers = memory_layers(layout.cell, weights)
        self._state_keys = list(actor.network.state_shapes) if weights else []
        self._evaluate = evaluator(layout)
        self._noises: dict[int, Any] = {}
        self._steppers: dict[tuple[FixedCell, int], Any] = {}
        is_index = not (self._family.is_real or self._family.one_hot or self._family.mask_key)
        self.can_compile = is_index and self._evaluate.is_one_call

    def compiled(self, key: Any, inputs: int, choices: int, envs: int, steps: int) -> Any:
        """A `CompiledPolicy`, if that entry is just what the actor reads."""
        fits = (self._only_key, self._shape, self._evaluate.evaluator.outputs)
        if not (self.can_compile and fits == (key, (inputs,), choices)):
            return None
        return CompiledPolicy(self._evaluate.evaluator, inputs, envs, steps)

    def __call__(self, now: Arrays, state: Arrays) -> tuple[Any, Any, Arrays]:
        x, family = self._read(now), self._family
        if self._layers:
            x, state = self._remember(x, state)
        outputs = self._evaluate(x)
        if len(x) not in self._noises:
            self._noises[len(x)] = _noise(len(x), outputs.shape[1], family.is_real)
        noise, draw = self._noises[len(x)]
        draw()
        if family.is_real:
            _gaussian_actions(outputs, noise, actions := np.empty_like(noise))
            return family.action(actions), outputs, state
        if family.mask_key is not None:
            self._mask(outputs, now)
        actions, unused = np.empty(len(x), np.int64), np.empty(len(x), f32)
        results = address(outputs), address(actions, np.int64), address(unused)
        choose(*outputs.shape, address(noise), 1, *results)
        if family.one_hot:
            actions = np.eye(outputs.shape[1], dtype=family.one_hot)[actions]
        return actions, outputs, state

    def _read(self, now: Arrays) -> np.ndarray:
        if self._only_key is not None:
            x = now[self._only_key]
        else:
            given = {entry.key: torch.from_numpy(now[entry.key]) for entry in self._entries}
            x = join(self._entries, given).numpy()
        check_observations(x.shape[1:], self._shape)  # the kernels check no bounds
        return np.ascontiguousarray(x, f32).reshape(len(x), -1)

    def _mask(self, logits: np.ndarray, now: Arrays) -> None:
        invalid = np.logical_not(now[self._family.mask_key]).reshape(len(logits), -1)
        if invalid.shape != logits.shape or invalid.all(1).any():
            self._actor(TensorDict(now, [len(logits)]))  # which says what is wrong
            raise ValueError(f"{self._family.mask_key!r} leaves the actor no valid action")
        np.putmask(logits, invalid, IMPOSSIBLE)

    def _remember(self, observation: np.ndarray, state: Arrays) -> tuple[np.ndarray, Arrays]:
        scaling, x = self._scaling, np.empty_like(observation)
        standardise_rows(observation, scaling.mean, scaling.gain, scaling.limit, x)
        following = {key: np.empty_like(value) for key, value in state.items()}
        for depth, layer in enumerate(self._layers):
            if (layer, len(x)) not in self._steppers:
                self._steppers[layer, len(x)] = _stepper(layer, len(self._state_keys), len(x))
            step, states = self._steppers[layer, len(x)]
            for part, key in enumerate(self._state_keys):
                states[part, 0] = state[key][:, depth]
            step(x)
            for part, key in enumerate(self._state_keys):
                following[key][:, depth] = states[part, 1]
            x = states[0, 1]
        return x, following


def _noise(envs: int, outputs: int, is_gaussian: bool) -> tuple[np.ndarray, Any]:
    """An array, and the function that fills it from torch's generator."""
    noise = torch.empty(envs, outputs // 2 if is_gaussian else outputs, dtype=torch.float32)
    return noise.numpy(), noise.normal_ if is_gaussian else noise.exponential_


def _stepper(layer: FixedCell, parts: int, envs: int) -> tuple[Any, np.ndarray]:
    states = aligned(parts, 2, envs, layer.units)
    return layer.loops.stepper(states), states


@kernel
def _gaussian_actions(outputs: Any, normal: Any, actions: Any) -> None:
    size = actions.shape[1]
    for n in range(len(actions)):
        for j in range(size):
            actions[n, j] = outputs[n, j] + normal[n, j] * math.exp(outputs[n, size + j])
