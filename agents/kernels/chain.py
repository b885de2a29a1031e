"""A chain of small linear layers and activations, as one kernel for each of f, J v and Jᵀ u.

A block of rows goes through every layer while it is in the cache, and threads meet only once.
`stages._Linear` and `stages._Activation` are the plain forms.

The layers' parameters are packed into one vector, each weight followed by its bias, and their
outputs lie side by side in one matrix. A row of `plan` describes one layer.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from numpy import float32 as f32
from torch import Tensor

from .dense import BLOCK_ROWS, TILE_ROWS, add_column_sums, fast_tanh, multiply
from .launch import Threaded, inlined, kernel, pasted, share

LINEAR, TANH, RELU = range(3)
_INPUTS, _OUTPUTS, _ACTIVATION, _OFFSET, _COLUMN = range(5)
# Gradients are summed over pieces that depend on the batch alone, and never on the thread count.
_ROWS_PER_PIECE, _MOST_PIECES = 128, 16


class Layer(NamedTuple):
    weight: Tensor
    mask: Tensor | None
    bias: Tensor
    activation: int


class FixedChain:
    """The chain at fixed weights. `run` it, then `push` or `pull`."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        rows, offset, column = [], 0, 0
        for layer in layers:
            outputs, inputs = layer.weight.shape
            if rows and rows[-1][_OUTPUTS] != inputs:
                raise ValueError(f"a layer of {inputs} inputs follows {rows[-1][_OUTPUTS]} outputs")
            rows.append((inputs, outputs, layer.activation, offset, column))
            offset, column = offset + outputs * (inputs + 1), column + outputs
        self._rows, self._plan, self._size, self._width = rows, np.array(rows), offset, column
        self._masks = [None if layer.mask is None else layer.mask.numpy() for layer in layers]
        self._weights, self._transposed = self._packed([(x.weight, x.bias) for x in layers])

    def run(self, inputs: Tensor) -> Tensor:
        self._x = x = np.ascontiguousarray(inputs.numpy())
        if x.ndim != 2 or x.shape[1] != self._rows[0][_INPUTS]:
            raise ValueError(f"a layer of {self._rows[0][_INPUTS]} inputs can't take {x.shape}")
        self._values = values = np.empty((len(x), self._width), f32)
        _forward(len(x) * self._size, self._plan, self._transposed, x, values)
        return self._last(values)

    def push(self, d_inputs: Tensor | None, tangents: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        """The tangent of the outputs, given those of each weight and bias."""
        x, moved = self._x, np.empty_like(self._values)
        dx = x[:0] if d_inputs is None else np.ascontiguousarray(d_inputs.numpy())
        along = self._packed(tangents)[1]
        work = 2 * len(x) * self._size
        _push(work, self._plan, self._transposed, along, x, dx, self._values, moved)
        return self._last(moved)

    def pull(
        self, d_outputs: Tensor, to_inputs: bool
    ) -> tuple[Tensor | None, list[tuple[Tensor, Tensor]]]:
        """The gradients of the inputs if asked, and of each weight and bias."""
        x, d = self._x, np.ascontiguousarray(d_outputs.numpy())
        pieces = min(-(-len(x) // _ROWS_PER_PIECE), _MOST_PIECES)
        sums, dx = np.zeros((pieces, self._size), f32), np.empty_like(x if to_inputs else x[:0])
        scratch = np.empty((pieces, 2 * BLOCK_ROWS, self._width), f32)
        work = 2 * len(x) * self._size
        _pull(work, self._plan, self._weights, x, self._values, d, scratch, sums, dx)
        total, gradients = sums.sum(0), []
        for (inputs, outputs, _, offset, _), mask in zip(self._rows, self._masks, strict=True):
            end = offset + inputs * outputs
            weight = total[offset:end].reshape(outputs, inputs)
            if mask is not None:
                _clear_masked(weight, mask)
            gradients.append(
                (torch.from_numpy(weight), torch.from_numpy(total[end : end + outputs]))
            )
        return torch.from_numpy(dx) if to_inputs else None, gradients

    def _packed(self, parameters: Sequence[tuple[Tensor, Tensor]]) -> tuple[np.ndarray, np.ndarray]:
        """With each weight as it is and transposed, masked in both."""
        straight, transposed = np.empty((2, self._size), f32)
        for (weight, bias), mask, row in zip(parameters, self._masks, self._rows, strict=True):
            arrays = [np.ascontiguousarray(tensor.detach().numpy()) for tensor in (weight, bias)]
            _pack(*arrays, _NO_MASK if mask is None else mask, row[_OFFSET], straight, transposed)
        return straight, transposed

    def _last(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values[:, self._rows[-1][_COLUMN] :]))


_NO_MASK = np.zeros((0, 0), np.bool_)


@kernel
def _pack(weight: Any, bias: Any, mask: Any, offset: int, straight: Any, transposed: Any) -> None:
    outputs, inputs = weight.shape
    for i in range(outputs):
        for j in range(inputs):
            value = weight[i, j] if len(mask) == 0 or mask[i, j] else f32(0)
            straight[offset + i * inputs + j] = transposed[offset + j * outputs + i] = value
        transposed[offset + weight.size + i] = bias[i]


@kernel
def _clear_masked(weight: Any, mask: Any) -> None:
    for i in range(len(weight)):
        for j in range(weight.shape[1]):
            weight[i, j] = weight[i, j] if mask[i, j] else f32(0)


@inlined
def _parts(packed: Any, layer: Any, rows: int) -> tuple[Any, Any]:
    """A layer's weight as a matrix of that many rows, and its bias as one row."""
    start, size, outputs = layer[_OFFSET], layer[_INPUTS] * layer[_OUTPUTS], layer[_OUTPUTS]
    weight = packed[start : start + size].reshape((rows, size // rows))
    return weight, packed[start + size : start + size + outputs].reshape((1, outputs))


@pasted
def _of(values: Any, layer: Any, low: int, high: int) -> Any:
    return values[low:high, layer[_COLUMN] : layer[_COLUMN] + layer[_OUTPUTS]]


@kernel
def _activate(values: Any, layer: Any, low: int, high: int) -> None:
    start, stop = layer[_COLUMN], layer[_COLUMN] + layer[_OUTPUTS]
    for n in range(low, high):
        row = values[n, start:stop]
        if layer[_ACTIVATION] == TANH:
            for j in range(len(row)):
                row[j] = fast_tanh(row[j])
        elif layer[_ACTIVATION] == RELU:
            for j in range(len(row)):
                row[j] = f32(0) if row[j] < 0 else row[j]


@kernel
def _times_slope(flowing: Any, values: Any, layer: Any) -> None:
    start, stop = layer[_COLUMN], layer[_COLUMN] + layer[_OUTPUTS]
    for n in range(len(values)):
        d, y = flowing[n, start:stop], values[n, start:stop]
        if layer[_ACTIVATION] == TANH:
            for j in range(len(d)):
                d[j] *= f32(1) - y[j] * y[j]
        elif layer[_ACTIVATION] == RELU:
            for j in range(len(d)):
                d[j] = d[j] if y[j] > 0 else f32(0)


@Threaded
def _forward(parts: int, plan: Any, transposed: Any, x: Any, values: Any) -> None:
    for part in prange(parts):
        first, stop = share(len(x), TILE_ROWS, np.intp(part), parts)
        _forward_rows(plan, transposed, x, values, first, stop)


@kernel
def _forward_rows(plan: Any, transposed: Any, x: Any, values: Any, first: int, stop: int) -> None:
    for low in range(first, stop, BLOCK_ROWS):
        high = min(low + BLOCK_ROWS, stop)
        for index in range(len(plan)):
            layer = plan[index]
            weight, bias = _parts(transposed, layer, layer[_INPUTS])
            inputs = _of(values, plan[index - 1], low, high) if index else x[low:high]
            multiply(bias, inputs, weight, _of(values, layer, low, high))
            _activate(values, layer, low, high)


@Threaded
def _push(
    parts: int, plan: Any, transposed: Any, along: Any, x: Any, dx: Any, values: Any, moved: Any
) -> None:
    for part in prange(parts):
        first, stop = share(len(x), TILE_ROWS, np.intp(part), parts)
        _push_rows(plan, transposed, along, x, dx, values, moved, first, stop)


@kernel
def _push_rows(
    plan: Any, transposed: Any, along: Any, x: Any, dx: Any, values: Any, moved: Any,
    first: int, stop: int,
) -> None:  # fmt: skip
    for low in range(first, stop, BLOCK_ROWS):
        high = min(low + BLOCK_ROWS, stop)
        for index in range(len(plan)):
            layer = plan[index]
            d_weight, d_bias = _parts(along, layer, layer[_INPUTS])
            inputs = _of(values, plan[index - 1], low, high) if index else x[low:high]
            out = _of(moved, layer, low, high)
            multiply(d_bias, inputs, d_weight, out)
            if index or len(dx):
                d_inputs = _of(moved, plan[index - 1], low, high) if index else dx[low:high]
                multiply(out, d_inputs, _parts(transposed, layer, layer[_INPUTS])[0], out)
            _times_slope(moved[low:high], values[low:high], layer)


@Threaded
def _pull(
    parts: int,
    plan: Any,
    weights: Any,
    x: Any,
    values: Any,
    d: Any,
    scratch: Any,
    sums: Any,
    dx: Any,
) -> None:
    for part in prange(parts):
        for piece in range(np.intp(part), len(sums), parts):
            first, stop = share(len(x), TILE_ROWS, piece, len(sums))
            _pull_rows(plan, weights, x, values, d, scratch[piece], sums[piece], dx, first, stop)


@kernel
def _pull_rows(
    plan: Any, weights: Any, x: Any, values: Any, d: Any, flowing: Any, sums: Any, dx: Any,
    first: int, stop: int,
) -> None:  # fmt: skip
    for low in range(first, stop, len(flowing)):
        high = min(low + len(flowing), stop)
        for n in range(high - low):
            for j in range(d.shape[1]):
                flowing[n, plan[-1, _COLUMN] + j] = d[low + n, j]
        for index in range(len(plan) - 1, -1, -1):
            layer = plan[index]
            _times_slope(flowing, values[low:high], layer)
            d_outputs = _of(flowing, layer, 0, high - low)
            inputs = _of(values, plan[index - 1], low, high) if index else x[low:high]
            d_weight, d_bias = _parts(sums, layer, layer[_OUTPUTS])
            multiply(d_weight, d_outputs.T, inputs, d_weight)
            add_column_sums(d_outputs, d_bias[0])
            if index or len(dx):
                d_inputs = _of(flowing, plan[index - 1], 0, high - low) if index else dx[low:high]
                multiply(
                    d_bias[:0], d_outputs, _parts(weights, layer, layer[_OUTPUTS])[0], d_inputs
                )
