"""A small network's inputs and outputs, as rows of NumPy arrays."""

import math
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor

from ...checks import check_observations
from ...networks.inputs import join, joined_shape
from ..cell import FixedCell
from .chain import Evaluator, FixedChain, joined
from .dense import standardise_rows
from .images import ImageFront
from .layout import Layout
from .maps import Maps
from .moments import Scaling

_IMAGES_AT_ONCE = 256  # so that a whole rollout's activations are never held


def scaling_of(layout: Layout) -> Scaling:
    return layout.made(_scaling)


def _scaling(layout: Layout) -> Scaling:
    return Scaling(layout.normalizer, math.prod(joined_shape(layout.entries)))


class Outputs:
    """From observations, or from the memory's outputs if there is one, to the layout's outputs."""

    def __init__(self, layout: Layout) -> None:
        self._front = ImageFront(layout.branches, layout.links[0]) if layout.branches else None
        self._chain = FixedChain(layout.links[bool(layout.branches) :])
        self._tails = [each.detach().numpy() for each in layout.tail]
        self._tail = joined(layout.tail) if layout.tail else np.empty(0, np.float32)
        self._maps, self.evaluator = Maps(layout.maps), Evaluator(self._chain, self._tail)
        self._scaling = scaling_of(layout)
        is_first = not (layout.memory or layout.branches)
        self._own = self._scaling if is_first else Scaling(None, self._chain.inputs)
        self.evaluator.struct.set(mean=self._own.mean, gain=self._own.gain)
        self.is_one_call = is_first and not layout.maps

    def read_parameters(self) -> None:
        self._scaling.read()
        self.evaluator.struct.set(limit=self._own.limit)
        self._chain.read_parameters()
        if self._tails:
            np.concatenate(self._tails, axis=None, out=self._tail)
        if self._front:
            self._front.set_weights(joined(self._front.parameters))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if self._front:
            if len(x) > (most := _IMAGES_AT_ONCE):
                return np.concatenate([self(x[n : n + most]) for n in range(0, len(x), most)])
            mean, gain, limit = self._scaling.mean, self._scaling.gain, self._scaling.limit
            standardise_rows(x, mean, gain, limit, scaled := np.empty_like(x))
            x = self._front.forward(scaled)
        outputs = self.evaluator(x)
        if self._maps:
            self._maps(outputs)
        return outputs


def evaluator(layout: Layout) -> Outputs:
    """At the present weights."""
    (outputs := layout.made(Outputs)).read_parameters()
    return outputs


def memory_layers(cell: Any, weights: list[Tensor]) -> list[FixedCell]:
    """`weights` are in the order of `layout.memory`, and already masked."""
    each = len(cell.roles()) if weights else 1
    return [FixedCell(cell, weights[n : n + each]) for n in range(0, len(weights), each)]


def input_rows(model: Any, layout: Layout, steps: TensorDictBase) -> np.ndarray:
    """One row for each step."""
    x = join(layout.entries, steps) if layout.origin else model.network.read(steps)
    check_observations(x.shape[steps.ndim :], joined_shape(layout.entries))  # the kernels don't
    return as_array(x, np.float32).reshape(steps.numel(), -1)


def as_array(tensor: Tensor, dtype: Any = None) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy(force=True), dtype)
