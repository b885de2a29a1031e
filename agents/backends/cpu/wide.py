"""A linear layer too wide for a chain, whose products skip the zeros that a ReLU leaves.

The outputs skip the zero inputs. Both gradients skip the zeros in that of the outputs.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy import float32 as f32

from .chain import TANH, Link, zeros
from .dense import BITS, load_panel, nonzero_bits, store_panel, transpose
from .launch import Threaded, inlined, kernel, share
from .simd import LANES, load_splat, lowest_bit, multiply_add

_PANEL = 4 * LANES  # columns; a row's sums over them fit in the registers of AVX2
_BLOCK = 128  # rows of the left matrix that fit in the second-level cache


def padded(rows: int, columns: int) -> np.ndarray:
    """Zeros, with each row widened to whole panels.

    One more vector keeps rows from lying a power of two apart, where they would share cache sets.
    """
    return zeros(rows, columns + -columns % _PANEL + LANES)


class WideLayer:
    """It is used as an `ImageFront` is, but its inputs and their gradient are `padded`.

    Its activation must be tanh or ReLU.
    """

    def __init__(self, link: Link) -> None:
        (mask,), (outputs, inputs) = link.masks, link.shape
        self.parameters, self.size = link.weights + link.biases, outputs * (inputs + 1)
        self._active = np.ones(link.shape, bool) if mask is None else mask.numpy().copy()
        self._weight, self._transposed = padded(outputs, inputs), padded(inputs, outputs)
        self._bias, self._zeros = padded(1, outputs), padded(1, inputs)
        self._outputs, self._inputs, self._activation = outputs, inputs, link.activation
        self._buffer = cache(lambda _name, *shape: padded(*shape))

    def set_weights(self, flat: np.ndarray) -> None:
        weight, self._bias[0, : self._outputs] = self._parts(flat)
        _copy_active(weight, self._active, self._weight)
        transpose(self._weight[:, : self._inputs], self._transposed)

    def forward(self, x: np.ndarray) -> np.ndarray:
        y = self._buffer("y", len(x), self._outputs)
        _product(self._bias, x, self._transposed, y)
        y = y[:, : self._outputs]
        self._x, self._y = x, np.tanh(y) if self._activation == TANH else np.maximum(y, 0)
        return self._y

    def backward(self, d: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Write the parameters' `gradient`, and return that of the inputs."""
        d = d * (1 - np.square(self._y) if self._activation == TANH else self._y > 0)
        d_weight, d_bias = self._parts(gradient)
        np.add.reduce(d, out=d_bias)
        transpose(d, turned := self._buffer("turned", self._outputs, len(d)))
        _product(self._zeros, turned, self._x, sums := self._buffer("sums", *d_weight.shape))
        _copy_active(sums, self._active, d_weight)
        _product(self._zeros, d, self._weight, dx := self._buffer("dx", len(d), self._inputs))
        return dx

    def _parts(self, flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return flat[: self._active.size].reshape(self._active.shape), flat[self._active.size :]


def _product(start: np.ndarray, a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """`out = start + a @ b`, where `start` is one row. All but `a` must be `padded`."""
    bits = np.empty((len(a), -(-len(b) // BITS)), np.int64)
    _multiply(len(a) * b.size, start, a, b, bits, out)


@kernel
def _copy_active(source: Any, active: Any, out: Any) -> None:
    for row in range(len(active)):
        for column in range(active.shape[1]):
            value = source[row, column]
            out[row, column] = value if active[row, column] else f32(0)


@Threaded
def _multiply(part: int, parts: int, start: Any, a: Any, b: Any, bits: Any, out: Any) -> None:
    first, stop = share(len(a), 1, part, parts)
    for low in range(first, stop, _BLOCK):
        _multiply_rows(start, a, b, bits, out, low, min(low + _BLOCK, stop))


@kernel
def _multiply_rows(start: Any, a: Any, b: Any, bits: Any, out: Any, low: int, high: int) -> None:
    for row in range(low, high):
        for part in range(bits.shape[1]):
            bits[row, part] = nonzero_bits(a[row], part * BITS, len(b) - part * BITS)
    for column in range(0, out.shape[1] - LANES, _PANEL):
        for part in range(bits.shape[1]):  # its rows of `b` stay in the first-level cache
            for row in range(low, high):
                _add_terms(start, a, b, bits[row, part], out, row, part, column)


@inlined
def _add_terms(
    start: Any, a: Any, b: Any, bits: int, out: Any, row: int, part: int, column: int
) -> None:
    to = row * (out.strides[0] // 4) + column
    sums = load_panel(out, to) if part else load_panel(start, column)
    while bits:
        k, bits = part * BITS + lowest_bit(bits), bits & (bits - 1)
        factor = load_splat(a, row * (a.strides[0] // 4) + k)
        sums = _add_panel(factor, load_panel(b, k * (b.strides[0] // 4) + column), sums)
    store_panel(out, to, sums)


@inlined
def _add_panel(factor: Any, panel: Any, sums: Any) -> Any:
    return (
        multiply_add(factor, panel[0], sums[0]),
        multiply_add(factor, panel[1], sums[1]),
        multiply_add(factor, panel[2], sums[2]),
        multiply_add(factor, panel[3], sums[3]),
    )
