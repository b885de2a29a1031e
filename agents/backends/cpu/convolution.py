"""A convolution and its ReLU, in which each input that is not zero adds to the outputs it reaches.

Most inputs are zero on a grid or a board, and after a ReLU. A table says where each one goes, so
the axes of an image may be in any order. The outputs are in the order of `Flatten`.
"""

import math
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy import float32 as f32
from torch import Tensor

from .chain import aligned, count_pieces, whole_vectors, zeros
from .dense import BITS, add_column_sums, nonzero_bits, transpose
from .launch import Threaded, kernel, share
from .simd import (
    LANES,
    load,
    load_splat,
    lowest_bit,
    multiply_add,
    splat,
    store,
    sum_lanes,
)

Shape = tuple[int, ...]


class Filters(NamedTuple):
    """A convolution with no padding, dilation or groups, and the `Image` that it takes."""

    weight: Tensor
    mask: Tensor | None
    bias: Tensor
    stride: Shape
    shape: Shape
    height_axis: int
    scale: float

    @property
    def output_shape(self) -> Shape:
        sizes = zip(
            self.shape[self.height_axis :], self.weight.shape[2:], self.stride, strict=False
        )
        return len(self.weight), *((side - size) // stride + 1 for side, size, stride in sizes)

    @property
    def lanes(self) -> int:
        """The number of filters, rounded up to whole vectors."""
        return whole_vectors(len(self.weight))


class Convolution:
    """It is used as an `ImageFront` is, on the columns of two matrices from `first` onwards."""

    def __init__(self, filters: Filters, first: tuple[int, int]) -> None:
        self.parameters, self._shape = [filters.weight, filters.bias], filters.weight.shape
        self.size = filters.weight.numel() + len(filters.bias)
        self._active = True if filters.mask is None else filters.mask.numpy().copy()
        count, *sides = filters.output_shape
        geometry = filters.stride, filters.shape, filters.height_axis
        self._table = _table(*geometry, tuple(self._shape[2:]), tuple(sides), filters.lanes)
        self._scale, self._places = f32(filters.scale), (*first, count)
        self._positions, self._buffer = math.prod(sides), cache(lambda _, *shape: aligned(*shape))
        self._packed = zeros(filters.weight[0].numel() + 1, filters.lanes)  # the bias comes last

    def set_weights(self, flat: np.ndarray) -> None:
        weight, bias = self._parts(flat)
        weight = np.where(self._active, weight, 0).reshape(len(bias), -1)
        self._packed[:-1, : len(bias)], self._packed[-1, : len(bias)] = weight.T * self._scale, bias

    def forward(self, x: np.ndarray, y: np.ndarray) -> None:
        self._pieces = count_pieces(len(x))
        scratch = self._buffer("scratch", self._pieces, self._positions, self._packed.shape[1])
        work = len(x) * self._positions * self._packed.size
        self._arguments = work, self._table, self._places, self._packed, scratch, x, y
        _forward(*self._arguments)

    def backward(self, d: np.ndarray, gradient: np.ndarray, dx: np.ndarray) -> None:
        """Write the parameters' `gradient`, and add to `dx` unless it is empty. It changes `d`.

        `dx` is left alone where the input is zero, since the ReLU before would stop it there.
        """
        sums = self._buffer("sums", self._pieces, *self._packed.shape)
        sums.fill(0)
        _backward(*self._arguments, d, sums, dx)
        d_weight, d_bias = self._parts(gradient)
        total = sums.sum(0)[:, : len(d_bias)]
        d_weight[:] = np.where(self._active, total[:-1].T.reshape(self._shape) * self._scale, 0)
        d_bias[:] = total[-1]

    def _parts(self, flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return flat[: -self._shape[0]].reshape(self._shape), flat[-self._shape[0] :]


@lru_cache(64)
def _table(
    stride: Shape, shape: Shape, height_axis: int, size: Shape, sides: Shape, lanes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Where each input goes.

    Its span holds the range of its pixel's taps, and the place of its channel's weights. A tap
    holds the places of one vector of outputs, and of its weights within a channel's.
    """
    inputs = np.arange(math.prod(shape)).reshape(shape)
    inputs = np.moveaxis(inputs, (height_axis, height_axis + 1), (0, 1))
    width, inputs = inputs.shape[1], inputs.reshape(math.prod(inputs.shape[:2]), -1)
    y, x, down, across, vector = np.indices((*sides, *size, lanes // LANES)).reshape(5, -1)
    pixel = (y * stride[0] + down) * width + x * stride[1] + across
    taps = np.stack([y * sides[1] + x, down * size[1] + across], 1) * lanes
    taps += vector[:, None] * LANES
    ends = np.cumsum([0, *np.bincount(pixel, minlength=len(inputs))])[:, None]
    spans = np.empty((inputs.size, 3), np.uint32)
    spans[inputs, 0], spans[inputs, 1] = ends[:-1], ends[1:]
    spans[inputs, 2] = np.arange(inputs.shape[1]) * math.prod(size) * lanes
    return spans, taps[pixel.argsort(kind="stable")].astype(np.uint32)


@Threaded
def _forward(
    part: int, parts: int, table: Any, places: Any, packed: Any, scratch: Any, x: Any, y: Any
) -> None:
    for piece in range(part, len(scratch), parts):
        first, stop = share(len(x), 1, piece, len(scratch))
        for row in range(first, stop):
            _forward_row(table, places, packed, scratch[piece], x[row], y[row])


@kernel
def _forward_row(table: Any, places: Any, packed: Any, outputs: Any, x: Any, y: Any) -> None:
    (spans, taps), (first_input, first_output, count) = table, places
    for lane in range(0, outputs.shape[1], LANES):
        bias = load(packed[-1], lane, LANES)
        for position in range(len(outputs)):
            store(outputs[position], lane, LANES, bias)
    for low in range(0, len(spans), BITS):
        bits = nonzero_bits(x, first_input + low, len(spans) - low)
        while bits:
            i, bits = low + lowest_bit(bits), bits & (bits - 1)
            value, channel = load_splat(x, first_input + i), np.intp(spans[i, 2])
            for tap in range(spans[i, 0], spans[i, 1]):
                to, weights = np.intp(taps[tap, 0]), load(packed, channel + taps[tap, 1], LANES)
                store(outputs, to, LANES, multiply_add(value, weights, load(outputs, to, LANES)))
    y = y[first_output : first_output + count * len(outputs)]
    transpose(outputs[:, :count], y.reshape((count, len(outputs))))
    for i in range(len(y)):
        y[i] = f32(0) if y[i] < 0 else y[i]


@Threaded
def _backward(
    part: int, parts: int, table: Any, places: Any, packed: Any, scratch: Any, x: Any, y: Any,
    d: Any, sums: Any, dx: Any,
) -> None:  # fmt: skip
    for piece in range(part, len(scratch), parts):
        first, stop = share(len(x), 1, piece, len(scratch))
        for row in range(first, stop):
            _through_relu(places, y[row], d[row], scratch[piece])
            _backward_row(table, places[0], packed, scratch[piece], x, row, sums[piece], dx)


@kernel
def _through_relu(places: Any, y: Any, d: Any, flowing: Any) -> None:
    _, first, count = places
    y, d = y[first : first + count * len(flowing)], d[first : first + count * len(flowing)]
    for i in range(len(d)):
        value = d[i]
        d[i] = value if y[i] > 0 else f32(0)
    transpose(d.reshape((count, len(flowing))), flowing)
    for position in range(len(flowing)):
        for lane in range(count, flowing.shape[1]):
            flowing[position, lane] = 0


@kernel
def _backward_row(
    table: Any, first: int, packed: Any, flowing: Any, x: Any, row: int, sums: Any, dx: Any
) -> None:
    spans, taps = table
    add_column_sums(flowing, sums[-1])
    for low in range(0, len(spans), BITS):
        bits = nonzero_bits(x[row], first + low, len(spans) - low)
        while bits:
            i, bits = low + lowest_bit(bits), bits & (bits - 1)
            value, channel = load_splat(x[row], first + i), np.intp(spans[i, 2])
            total = splat(f32(0))
            for tap in range(spans[i, 0], spans[i, 1]):
                to, d = channel + taps[tap, 1], load(flowing, np.intp(taps[tap, 0]), LANES)
                store(sums, to, LANES, multiply_add(value, d, load(sums, to, LANES)))
                if len(dx):
                    total = multiply_add(d, load(packed, to, LANES), total)
            if len(dx):
                dx[row, first + i] += sum_lanes(total)
