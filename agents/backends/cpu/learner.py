"""A small network in training: any memory or convolutions, and then a chain with its loss."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ...networks import adapter
from .chain import MOST_PIECES, FixedChain, joined, parted, whole_vectors, zeros
from .clipped import categorical, gaussian, squared_error
from .dense import standardise_rows
from .descent import RECORD
from .flat import input_rows, memory_layers, scaling_of
from .images import ImageFront
from .layout import Layout
from .maps import Maps


class FlatNetwork:
    """It trains as a `Learner`, whose flat arrays follow the order of `parameters`."""

    def __init__(self, layout: Layout) -> None:
        self.front: ImageFront | _Memory | None = _Memory(layout) if layout.memory else None
        if layout.branches:
            self.front = ImageFront(layout.branches, layout.links[0])
        self.chain, self._layout = FixedChain(layout.links[bool(layout.branches) :]), layout
        self._maps, trained = Maps(layout.maps), [p for p in layout.tail if p.requires_grad]
        first = self.front.parameters if self.front else []
        self.parameters = [*first, *self.chain.parameters, *trained]
        self.outputs = self.chain.outputs * (1 + bool(layout.tail))

    def fields(self, start: int, weights: np.ndarray, gradient: np.ndarray) -> dict[str, Any]:
        """Those of its `Learner` that never change, with its part of the arrays from `start`."""
        stop = start + sum(p.numel() for p in self.parameters)
        middle = start + (self.front.size if self.front else 0)
        self._weights, self._gradient = weights[start:middle], gradient[start:middle]
        tail = weights[middle + self.chain.size : stop]
        tail_size = self.outputs - self.chain.outputs
        self._fixed_tail = None if len(tail) == tail_size else (tail := zeros(tail_size))
        sums = zeros(MOST_PIECES, whole_vectors(self.chain.size + tail_size))
        found = {"chain": self.chain.struct, "has_front": bool(self.front), "tail": tail}
        found |= {"tail_size": tail_size, "start": start, "chain_start": middle, "stop": stop}
        family: Any = self._layout.family
        loss = squared_error if family is None else gaussian if family.is_real else categorical
        found |= {"sums": sums, "sums_down": sums.shape[1]}
        found |= {"loss": loss.address, "is_policy": family is not None}
        found |= {"records": zeros(MOST_PIECES, 2 * RECORD).view(np.float64)}
        return found | (self._maps.fields() if self._maps else {})

    def read(self, model: Any, rollout: TensorDictBase) -> np.ndarray:
        """The normalised observations, one row a frame. It also notes the masks and the state."""
        self.chain.read_parameters()
        if self._fixed_tail is not None:
            self._fixed_tail[:] = joined(self._layout.tail)
        if self.front:
            self.front.read(model, rollout)
        x = self.inputs = input_rows(model, self._layout, rollout)
        standardise_rows(x, *scaling_of(self._layout).read(), scaled := np.empty_like(x))
        return scaled

    def through_front(self, x: np.ndarray, frames: np.ndarray) -> tuple[np.ndarray, Any]:
        """The chain's inputs for those frames, and a function that takes their gradient."""
        front: Any = self.front
        front.set_weights(self._weights)
        return front.forward(x.take(frames, 0), frames), lambda d: front.backward(d, self._gradient)


class _Memory:
    def __init__(self, layout: Layout) -> None:
        self._cell, self._all_masks = layout.cell, [mask for _, mask in layout.memory]
        self.parameters = [weight for weight, _ in layout.memory]
        self.size = sum(p.numel() for p in self.parameters)

    def read(self, model: Any, rollout: TensorDictBase) -> None:
        self._masks = [None if mask is None or mask.all() else mask for mask in self._all_masks]
        self._keep, self._length = (~rollout["is_init"]).float().flatten(), rollout.shape[1]
        self._first = [rollout[key][:, 0].float() for key in adapter.state_keys(model)]

    def set_weights(self, flat: np.ndarray) -> None:
        self._layers = memory_layers(self._cell, self._masked(parted(flat, self.parameters)))

    def forward(self, inputs: np.ndarray, frames: np.ndarray) -> np.ndarray:
        x, rows = (torch.from_numpy(a).unflatten(0, (self._length, -1)) for a in (inputs, frames))
        keep, envs = self._keep[rows], rows[0] // self._length
        for depth, layer in enumerate(self._layers):
            x = layer.run(x, keep, [state[envs, depth] for state in self._first])[0]
        return x.flatten(0, 1).numpy()

    def backward(self, d_outputs: np.ndarray, gradient: np.ndarray) -> None:
        d: Any = torch.from_numpy(d_outputs).unflatten(0, (self._length, -1))
        gradients = []
        for layer in reversed(self._layers):
            d, _, found = layer.vjp(d[None], to_inputs=layer is not self._layers[0])
            gradients = found + gradients
        self._layers = []  # which hold the minibatch's activations
        np.concatenate([each.numpy() for each in self._masked(gradients)], axis=None, out=gradient)

    def _masked(self, tensors: list[Tensor]) -> list[Tensor]:
        pairs = zip(tensors, self._masks, strict=True)
        return [t if mask is None else torch.where(mask, t, 0.0) for t, mask in pairs]
