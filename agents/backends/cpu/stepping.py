"""One step of a small actor on NumPy arrays, since torch's calls cost more than the arithmetic."""

import math
from functools import cache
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
from .dense import standardise_rows
from .flat import evaluator, memory_layers, scaling
from .launch import kernel
from .layout import Layout

Arrays = dict[Any, np.ndarray]


class ArrayStepper:
    """From the env's entries and the recurrent state, to actions, outputs and the next state."""

    @torch.no_grad()
    def __init__(self, actor: Any, layout: Layout) -> None:
        self._actor, self._entries = actor, layout.entries
        self._scaling: Any = scaling(layout) if layout.memory else None
        self._family: Any = layout.family
        self._shape, first = joined_shape(layout.entries), layout.entries[0]
        self._only_key = first.key if first.shape == self._shape and not first.choices else None
        weights = [w if mask is None else torch.where(mask, w, 0.0) for w, mask in layout.memory]
        self._layers = memory_layers(layout.cell, weights)
        self._state_keys = list(actor.network.state_shapes) if weights else []
        self._evaluate = evaluator(layout)
        self._noise, self._steppers = cache(_noise), cache(_stepper)

    def __call__(self, now: Arrays, state: Arrays) -> tuple[Any, Any, Arrays]:
        x, family = self._read(now), self._family
        if self._layers:
            x, state = self._remember(x, state)
        outputs = self._evaluate(x)
        noise, draw = self._noise(*outputs.shape, family.is_real)
        draw()
        if family.is_real:
            _gaussian_actions(outputs, noise, actions := np.empty_like(noise))
            return family.action(actions), outputs, state
        if family.mask_key is not None:
            self._mask(outputs, now)
        _categorical_actions(outputs, noise, actions := np.empty(len(x), np.int64))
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
        standardise_rows(observation, *self._scaling, x := np.empty_like(observation))
        following = {key: np.empty_like(value) for key, value in state.items()}
        for depth, layer in enumerate(self._layers):
            step, states = self._steppers(layer, len(self._state_keys), len(x))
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


@kernel
def _categorical_actions(logits: Any, exponential: Any, actions: Any) -> None:
    for n in range(len(actions)):
        best = -math.inf
        actions[n] = 0
        for j in range(logits.shape[1]):
            score = logits[n, j] - math.log(exponential[n, j])
            if score > best:
                best = score
                actions[n] = j
