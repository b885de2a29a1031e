"""A chain of small linear layers and activations, forwards and backwards.

A block of rows goes through every layer while it is in the cache. The layers' parameters are packed
into one vector, each weight followed by its bias. The block's inputs and each layer's outputs lie
side by side in one matrix. Nothing here checks a shape: `layout.layout_of` does.
"""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from numpy import float32 as f32
from torch import Tensor

from .dense import BLOCK_ROWS, copy, copy_active, transpose_floats, vector_tanh
from .gemm import FROM_ZERO, TILE_ROWS, gemm
from .launch import in_parallel, inlined, share, team
from .native import Bools, Doubles, Floats, Structs, address, linked
from .simd import LANES, load, splat, store, sum_lanes, where_below

LINEAR, TANH, RELU = range(3)
# Gradients are summed over pieces that depend on the batch alone, and never on the thread count.
ROWS_PER_PIECE, ENVS_PER_PIECE, MOST_PIECES = 128, 4 * TILE_ROWS, 16
_FEW = 4


class Link(NamedTuple):
    """A linear layer, or several side by side on the same inputs, and its activation."""

    weights: list[Tensor]
    masks: list[Tensor | None]
    biases: list[Tensor]
    activation: int

    @property
    def shape(self) -> tuple[int, int]:
        return sum(map(len, self.biases)), self.weights[0].shape[1]


class Layer(NamedTuple):
    inputs: int
    outputs: int
    activation: int
    offset: int  # of its weight among the parameters
    source: int  # the column of its inputs
    column: int  # and of its outputs


class Chain(NamedTuple):
    layers: Annotated[Any, Layer]
    depth: int
    size: int  # of the parameters
    width: int  # of a block
    active: Bools
    weights: Floats  # masked
    transposed: Floats  # the same, with each weight transposed


class Evaluation(NamedTuple):
    chain: Annotated[Any, Chain]
    mean: Doubles
    gain: Doubles
    limit: float
    tail: Floats  # it goes beside the outputs
    tail_size: int
    blocks: Floats  # one for each part


Chains = Annotated[Any, Chain]
Evaluations = Annotated[Any, Evaluation]


class FixedChain:
    """Call `read_parameters` before any use, and again whenever the masks may have changed."""

    def __init__(self, links: Sequence[Link]) -> None:
        self.inputs, self.outputs = links[0].shape[1], links[-1].shape[0]
        layers, offset, source, column = [], 0, 0, whole_vectors(self.inputs)
        for link in links:
            outputs, inputs = link.shape
            layers.append(Layer(inputs, outputs, link.activation, offset, source, column))
            offset, source = offset + outputs * (inputs + 1), column
            column += whole_vectors(outputs)
        self.size, self.width = offset, source + whole_vectors(2 * self.outputs)  # with any tail
        self.parameters = [tensor for link in links for tensor in link.weights + link.biases]
        self._views = [tensor.detach().numpy() for tensor in self.parameters]
        self._active, self._weights = np.ones(self.size, np.bool_), aligned(self.size)
        self._masks = []
        for link, layer in zip(links, layers, strict=True):
            end = layer.offset
            for weight, mask in zip(link.weights, link.masks, strict=True):
                start, end = end, end + weight.numel()
                if mask is not None:
                    self._masks.append((self._active[start:end].reshape(mask.shape), mask.numpy()))
        self.struct = Structs(Chain, {"depth": len(layers), "size": self.size, "width": self.width})
        self.struct.set(layers=Structs(Layer, *(layer._asdict() for layer in layers)))
        self.struct.set(active=self._active, weights=self._weights, transposed=aligned(self.size))
        self._packing = self.struct.address, address(self._weights)

    def read_parameters(self) -> None:
        for active, mask in self._masks:
            active[...] = mask
        np.concatenate(self._views, axis=None, out=self._weights)
        pack(*self._packing)


class Evaluator:
    """From raw inputs to outputs with `tail` beside them, as one call that keeps nothing."""

    def __init__(self, chain: FixedChain, tail: np.ndarray) -> None:
        self._chain, self._parts, self.outputs = chain, 0, chain.outputs + len(tail)
        self.struct = Structs(Evaluation, {"chain": chain.struct, "tail": tail})
        self.struct.set(tail_size=len(tail))

    def team(self, rows: int) -> tuple[int, int]:
        parts, threads = team(rows * self._chain.size)
        if parts > self._parts:
            self.struct.set(blocks=zeros(parts, BLOCK_ROWS, self._chain.width))
            self._parts = parts
        return parts, threads

    def __call__(self, x: np.ndarray) -> np.ndarray:
        out = np.empty((len(x), self.outputs), f32)
        _evaluate(self.struct.address, address(x), len(x), address(out), *self.team(len(x)))
        return out


@inlined
def cut(total: int, wanted: int) -> tuple[int, int]:
    """The size and number of pieces, of about the `wanted` size and in whole tiles."""
    pieces = min(max(-(-total // wanted), 1), MOST_PIECES)
    size = max(-(-total // (TILE_ROWS * pieces)), 1) * TILE_ROWS
    return size, max(-(-total // size), 1)


def count_pieces(rows: int) -> int:
    return cut.py_func(rows, ROWS_PER_PIECE)[1]


def whole_vectors(count: int) -> int:
    return count + -count % LANES


def aligned(*shape: int) -> np.ndarray:
    """Torch's memory starts at a cache line, so no vector of a padded row straddles two."""
    return torch.empty(shape, dtype=torch.float32, device="cpu").numpy()


def zeros(*shape: int) -> np.ndarray:
    (array := aligned(*shape)).fill(0)
    return array


def joined(tensors: Iterable[Tensor]) -> np.ndarray:
    return np.concatenate([tensor.detach().numpy() for tensor in tensors], axis=None)


def parted(flat: np.ndarray, like: Iterable[Tensor]) -> list[Tensor]:
    """The reverse of `joined`, as views."""
    parts, end = [], 0
    for tensor in like:
        start, end = end, end + tensor.numel()
        parts.append(torch.from_numpy(flat[start:end].reshape(tensor.shape)))
    return parts


@linked
def pack(chains: Chains, flat: Floats) -> None:
    """Take these weights."""
    chain = chains[0]
    copy_active(flat, chain.active, chain.weights, chain.size)
    for index in range(chain.depth):
        inputs, outputs, _, offset, _, _ = chain.layers[index]
        weight, turned = chain.weights + offset, chain.transposed + offset
        transpose_floats(outputs, inputs, weight, inputs, turned, outputs)


@inlined
def _dots(
    rows: int, outputs: int, inputs: int, bias: Floats, x: Floats, weight: Floats, y: Floats,
    width: int,
) -> None:  # fmt: skip
    last = (rows - 1) * width
    for unit in range(outputs):
        for first in range(0, rows * width, 2 * width):
            second, a, b = min(first + width, last), splat(f32(0)), splat(f32(0))
            for at in range(0, inputs, LANES):
                weights = load(weight, unit * inputs + at, LANES)
                a = a + weights * load(x, first + at, LANES)
                b = b + weights * load(x, second + at, LANES)
            y[first + unit], y[second + unit] = bias[unit] + sum_lanes(a), bias[unit] + sum_lanes(b)


@inlined
def is_turned(layer: Layer) -> bool:
    """Whether its weight's gradient is summed as a transpose, whose rows are whole vectors."""
    return layer.inputs % LANES != 0 and layer.outputs % LANES == 0


@linked
def forward(chains: Chains, block: Floats, rows: int) -> None:
    """From the block's inputs, to the outputs of every layer."""
    chain, width = chains[0], chains[0].width
    for index in range(chain.depth):
        inputs, outputs, activation, offset, source, column = chain.layers[index]
        bias, weight = chain.weights + (offset + inputs * outputs), chain.transposed + offset
        x, y = block + source, block + column
        if outputs <= _FEW and inputs % LANES == 0:  # the product would leave most lanes idle
            _dots(rows, outputs, inputs, bias, x, chain.weights + offset, y, width)
        else:
            gemm(rows, outputs, inputs, bias, 0, x, width, 1, weight, outputs, y, width)
        for row in range(rows if activation != LINEAR else 0):
            for at in range(row * width, row * width + outputs, LANES):
                z = load(y, at, LANES)
                z = vector_tanh(z) if activation == TANH else where_below(z, 0, 0, z)
                store(y, at, LANES, z)


@linked
def backward(
    chains: Chains, block: Floats, flowing: Floats, rows: int, sums: Floats, adds: int,
    to_inputs: int,
) -> None:  # fmt: skip
    """`flowing` is shaped like the block, and starts with the gradient of the last outputs.

    That of the parameters is written to `sums`, or added if `adds`. See `is_turned`.
    """
    chain, width = chains[0], chains[0].width
    for index in range(chain.depth - 1, -1, -1):
        inputs, outputs, activation, offset, source, column = chain.layers[index]
        d_weight, d_bias = sums + offset, sums + (offset + inputs * outputs)
        x, y, dx, dy = block + source, block + column, flowing + source, flowing + column
        for unit in range(0, outputs, LANES):
            total = load(d_bias, unit, outputs - unit) if adds else splat(f32(0))
            for at in range(unit, rows * width, width):
                d, value = load(dy, at, LANES), load(y, at, LANES)
                if activation == TANH:
                    d = d * (1 - value * value)
                elif activation == RELU:
                    d = where_below(0, value, d, 0)
                store(dy, at, LANES, d)
                total = total + d
            store(d_bias, unit, outputs - unit, total)
        if is_turned(chain.layers[index]):
            left, right, height, length = x, dy, inputs, outputs
        else:
            left, right, height, length = dy, x, outputs, inputs
        start = length if adds else FROM_ZERO
        gemm(height, length, rows, d_weight, start, left, 1, width, right, width, d_weight, length)
        if index or to_inputs:
            weight = chain.weights + offset
            gemm(rows, inputs, outputs, dx, FROM_ZERO, dy, width, 1, weight, inputs, dx, width)


@linked
def evaluate_rows(
    evaluations: Evaluations, part: int, x: Floats, rows: int, out: Floats, out_down: int
) -> None:
    chains, mean, gain, limit, tail, tail_size, blocks = evaluations[0]
    chain = chains[0]
    inputs, last, width = chain.layers[0].inputs, chain.layers[chain.depth - 1], chain.width
    block = blocks + part * BLOCK_ROWS * width
    for low in range(0, rows, BLOCK_ROWS):
        count = min(BLOCK_ROWS, rows - low)
        for n in range(count):
            given, scaled = x + (low + n) * inputs, block + n * width
            for j in range(inputs):
                value = (given[j] - mean[j]) * gain[j]
                scaled[j] = limit if value > limit else -limit if value < -limit else value
        forward(chains, block, count)
        for n in range(count):
            row = out + (low + n) * out_down
            copy(block + (n * width + last.column), row, last.outputs)
            copy(tail, row + last.outputs, tail_size)


@inlined
def _evaluate_part(
    part: int, parts: int, evaluations: Evaluations, x: Floats, rows: int, out: Floats
) -> None:
    chain = evaluations[0].chain[0]
    size = chain.layers[chain.depth - 1].outputs + evaluations[0].tail_size
    first, stop = share(rows, TILE_ROWS, part, parts)
    x = x + first * chain.layers[0].inputs
    evaluate_rows(evaluations, part, x, stop - first, out + first * size, size)


@linked
def _evaluate(
    evaluations: Evaluations, x: Floats, rows: int, out: Floats, parts: int, threads: int
) -> None:
    in_parallel(_evaluate_part, parts, threads, (evaluations, x, rows, out))
