"""A small network whose weights and gradient are parts of flat NumPy arrays."""

import math
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ...masks.layers import mask_of
from ...networks.network import AppendLogStd, Network
from ...networks.normalizer import Normalizer
from ...networks.recurrent import ResettableLSTM
from ..lstm import FixedLSTM
from .chain import FixedChain, parted
from .dense import standardise_rows
from .launch import compiled_for
from .links import linked


def fits_arrays(network: Network) -> bool:
    """Whether it is perhaps an LSTM, then one chain, and perhaps a log σ, all fitting together."""
    parts, width = linked(network.layers), network.observation_shape
    if type(lstm := parts[0]) is ResettableLSTM and compiled_for(network.like):
        if width != lstm.get_parameter("weight_ih_l0").shape[1:]:
            return False
        parts, width = parts[1:], (lstm.hidden_size,)
    links, *rest = parts or [None]
    return (
        isinstance(links, list)
        and links[0].weight.shape[1:] == width
        and [type(part) for part in rest] in ([], [AppendLogStd])
        and all(part.log_std.shape == links[-1].bias.shape for part in rest)  # pyright: ignore[reportAttributeAccessIssue]
        and type(network.normalizer) in (Normalizer, type(None))
    )


def scaling(network: Network) -> tuple[np.ndarray, np.ndarray, float]:
    """The normaliser's mean, gain and limit."""
    if (normalizer := network.normalizer) is None:
        return unscaled(*network.observation_shape)
    mean, gain = (
        t.double().expand(network.observation_shape) for t in (normalizer.mean, normalizer.gain())
    )
    return as_array(mean), as_array(gain), float(normalizer.LIMIT)


def unscaled(size: int) -> tuple[np.ndarray, np.ndarray, float]:
    return np.zeros(size), np.ones(size), math.inf


def as_array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy(force=True))


class FlatNetwork:
    """For a network that `fits_arrays`. The flat arrays follow the order of `parameters`."""

    def __init__(self, model: Any) -> None:
        parts: list[Any] = linked(model.network.layers)
        self._model, self._memory, self._masks = model, [], []
        if type(lstm := parts[0]) is ResettableLSTM:
            names = [
                n for depth in range(parts.pop(0).num_layers) for n in lstm.parameter_names(depth)
            ]
            self._memory = [getattr(lstm, name) for name in names]
            masks = (mask_of(lstm, name) for name in names)
            self._masks = [None if mask is None or mask.all() else mask for mask in masks]
        self._chain = FixedChain(parts[0])
        self.parameters = [*self._memory, *self._chain.parameters, *(p.log_std for p in parts[1:])]

    def share(self, weights: np.ndarray, gradient: np.ndarray) -> None:
        start = sum(p.numel() for p in self._memory)
        ends = [start, start + self._chain.size]
        memory, self._weights, self._log_std = np.split(weights, ends)
        d_memory, self._gradient, self._d_log_std = np.split(gradient, ends)
        self._memory, self._d_memory = parted(memory, self._memory), parted(d_memory, self._memory)

    def read(self, rollout: TensorDictBase) -> np.ndarray:
        """The normalised observations, one row a frame. It also notes the recurrent state."""
        x = as_array(rollout["observation"].flatten(0, 1).float())
        standardise_rows(x, *scaling(self._model.network), scaled := np.empty_like(x))
        self._keep, self._length = (~rollout["is_init"]).float().flatten(), rollout.shape[1]
        self._first = [rollout[key][:, 0].float() for key in self._model.initial_state(0)]
        return scaled

    def forward(self, x: np.ndarray, frames: np.ndarray) -> np.ndarray:
        self._chain.set_weights(self._weights)
        means = self._chain.forward(self._remember(x, frames) if self._memory else x)
        if not len(self._log_std):
            return means
        outputs = np.empty((len(x), 2, means.shape[1]), np.float32)
        outputs[:, 0], outputs[:, 1] = means, self._log_std
        return outputs.reshape(len(x), -1)

    def backward(self, d_outputs: np.ndarray) -> None:
        """Write the gradient, given that of the last outputs."""
        if size := len(self._log_std):
            np.add.reduce(d_outputs[:, size:], out=self._d_log_std)
            d_outputs = np.ascontiguousarray(d_outputs[:, :size])
        dx = self._chain.backward(d_outputs, self._gradient, to_inputs=bool(self._memory))
        if self._memory:
            d: Any = torch.from_numpy(dx).unflatten(0, (self._length, -1))
            found: list[Tensor] = []
            for layer in reversed(self._layers):
                d, _, _, found[:0] = layer.vjp(
                    d, torch.zeros_like(d[0]), layer is not self._layers[0]
                )
            torch._foreach_copy_(self._d_memory, self._masked(found))

    def regress(
        self, x: np.ndarray, frames: np.ndarray, target: np.ndarray, weight: float
    ) -> float:
        """Find the gradient of `weight` × the mean squared error, and return that error."""
        error = (self.forward(x, frames) - target).reshape(len(x), 1)
        self.backward(error * np.float32(2 * weight / len(x)))
        return float(np.square(error).sum()) / len(x)

    def _remember(self, inputs: np.ndarray, frames: np.ndarray) -> np.ndarray:
        x, rows = (torch.from_numpy(a).unflatten(0, (self._length, -1)) for a in (inputs, frames))
        weights, keep = self._masked(self._memory), self._keep[rows]
        h, c = (state[rows[0] // self._length] for state in self._first)
        self._layers = [FixedLSTM(*weights[n : n + 4]) for n in range(0, len(weights), 4)]
        for depth, layer in enumerate(self._layers):
            x = layer.run(x, h[:, depth], c[:, depth], keep)
        return x.flatten(0, 1).numpy()

    def _masked(self, tensors: list[Tensor]) -> list[Tensor]:
        pairs = zip(tensors, self._masks, strict=True)
        return [t if mask is None else torch.where(mask, t, 0.0) for t, mask in pairs]
