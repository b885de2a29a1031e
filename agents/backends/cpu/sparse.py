"""Products with a sparse matrix, for float32 on the CPU.

The batch is taken a tile at a time, and turned to [feature, sample] in a scratch buffer that stays
in cache. One weight then meets a whole tile in a few vector instructions, with no gather.
Nothing here checks a shape or an index: `Pattern` does.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from ...masks.sparse_products import Matrix
from ..check import Declined, FastPath
from .dense import transpose
from .launch import Threaded, compiled_for, inlined, kernel, share
from .simd import LANES, load, load_splat, multiply_add, splat, store, sum_lanes

_WIDE = 4 * LANES  # samples in a tile: as many sums as fit in AVX2's registers
_BLOCK = 128  # rows of the matrix that are turned back together
_COST = 4  # of a multiply-add here, in dense ones


class CompiledMatrix(Matrix):
    is_fast = True

    def multiply(self, values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        out, order = x.new_empty(len(x), self._shape[0]), self._order
        values = values if order is None else values.index_select(0, order)
        offsets = x.new_zeros(self._shape[0]) if bias is None else bias
        arrays = map(_array, (values, offsets, x, out, _scratch(x)))
        _multiply(self._work(x), *self._indices, *arrays)
        return out

    def correlate(self, grad: Tensor, x: Tensor) -> Tensor:
        sums, order = x.new_zeros(len(self._rows)), self._order
        _correlate(self._work(x), *self._indices, *map(_array, (grad, x, sums, _scratch(x))))
        return sums if order is None else torch.empty_like(sums).scatter_(0, order, sums)

    @cached_property
    def _indices(self) -> list[np.ndarray]:
        """Unsigned, or Numba tests every index for being negative."""
        return [part.numpy().view(np.uint32) for part in self._compressed[:2]]

    @cached_property
    def _order(self) -> Tensor | None:
        """None if the edges are sorted as they are."""
        order = self._compressed[2]
        return order if (order.diff() < 0).any() else None

    def _work(self, x: Tensor) -> int:
        return _COST * len(self._rows) * max(len(x), LANES)


class CompiledProducts(FastPath):
    mirrors, key, device = ("masks.sparse_products",), None, torch.device("cpu")

    def __init__(self, like: Tensor) -> None:
        if not compiled_for(like):
            raise Declined

    def run(self) -> type[Matrix]:
        return CompiledMatrix

    def sample(self) -> tuple[Any, ...]:
        return (torch.empty(150, 140, dtype=torch.float32, device="cpu").normal_(),)

    def observe(self, result: Any, *args: Any) -> Mapping[str, Any]:
        (dense,), found = args, {}
        mask = torch.rand_like(dense) < 0.2
        matrix, values = result(*mask.nonzero().T, dense.shape), dense[mask]
        for rows in (9, 70):  # each has a tile width of its own
            x, grad = (dense.new_empty(rows, size).normal_() for size in (140, 150))
            found[f"product of {rows}"] = matrix.multiply(values, x, grad[0])
            found[f"gradient of {rows}"] = matrix.correlate(grad, x)
        return found


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.contiguous().numpy(force=True)


def _scratch(x: Tensor) -> Tensor:
    """For each thread, a tile of the input and a block of rows. Torch aligns it."""
    width = _WIDE if len(x) > 2 * LANES else LANES
    return x.new_empty(torch.get_num_threads(), x.shape[1] + _BLOCK, width)


@inlined
def _pack(part: Any, tile: Any) -> None:
    if len(part) < tile.shape[1]:
        for offset in range(0, tile.size, LANES):
            store(tile, offset, LANES, splat(0.0))
    transpose(part, tile)


@inlined
def _load_wide(array: Any, at: int) -> tuple[Any, Any, Any, Any]:
    a, b = load(array, at, LANES), load(array, at + LANES, LANES)
    return a, b, load(array, at + 2 * LANES, LANES), load(array, at + 3 * LANES, LANES)


@Threaded
def _multiply(
    parts: int, starts: Any, columns: Any, values: Any, bias: Any, x: Any, out: Any, scratch: Any
) -> None:
    width, blocks = scratch.shape[2], -(-len(bias) // _BLOCK)
    for part in prange(parts):
        tile, block = scratch[part, :-_BLOCK], scratch[part, -_BLOCK:]
        begin, end = share(-(-len(x) // width) * blocks, 1, np.intp(part), parts)
        for job in range(begin, end):
            sample, row = job // blocks * width, job % blocks * _BLOCK
            if job == begin or row == 0:
                _pack(x[sample : sample + width], tile)
            _multiply_rows(starts[row:], columns, values, bias[row : row + _BLOCK], tile, block)
            transpose(block[: len(bias) - row, : len(x) - sample], out[sample:, row:])


@kernel
def _multiply_rows(starts: Any, columns: Any, values: Any, bias: Any, x: Any, out: Any) -> None:
    for row in range(len(bias)):
        a = b = c = d = load_splat(bias, row)
        if x.shape[1] == _WIDE:
            for edge in range(starts[row], starts[row + 1]):
                weight = load_splat(values, edge)
                p, q, r, s = _load_wide(x, columns[edge] * _WIDE)
                a, b = multiply_add(weight, p, a), multiply_add(weight, q, b)
                c, d = multiply_add(weight, r, c), multiply_add(weight, s, d)
            for place, sums in enumerate((a, b, c, d)):
                store(out, row * _WIDE + place * LANES, LANES, sums)
        else:
            b = splat(0.0)  # two sums take turns, so that neither waits for its own last result
            for edge in range(starts[row], starts[row + 1]):
                inputs = load(x, columns[edge] * LANES, LANES)
                a, b = b, multiply_add(load_splat(values, edge), inputs, a)
            store(out, row * LANES, LANES, multiply_add(splat(1.0), a, b))


@Threaded
def _correlate(
    parts: int, starts: Any, columns: Any, grad: Any, x: Any, out: Any, scratch: Any
) -> None:
    # Threads split the rows, never the batch, so each sum has one order.
    width = scratch.shape[2]
    for part in prange(parts):
        tile, block = scratch[part, :-_BLOCK], scratch[part, -_BLOCK:]
        first, stop = share(grad.shape[1], _BLOCK, np.intp(part), parts)
        for sample in range(0, len(x), width):
            _pack(x[sample : sample + width], tile)
            for row in range(first, stop, _BLOCK):
                _pack(grad[sample : sample + width, row : row + _BLOCK], block)
                _correlate_rows(starts[row : row + _BLOCK + 1], columns, block, tile, out)


@kernel
def _correlate_rows(starts: Any, columns: Any, grad: Any, x: Any, out: Any) -> None:
    zero = splat(0.0)
    for row in range(len(starts) - 1):
        if x.shape[1] == _WIDE:
            a, b, c, d = _load_wide(grad, row * _WIDE)
            for edge in range(starts[row], starts[row + 1]):
                p, q, r, s = _load_wide(x, columns[edge] * _WIDE)
                dot = multiply_add(b, q, multiply_add(a, p, zero))
                out[edge] += sum_lanes(multiply_add(d, s, multiply_add(c, r, dot)))
        else:
            a = load(grad, row * LANES, LANES)
            for edge in range(starts[row], starts[row + 1]):
                out[edge] += sum_lanes(multiply_add(a, load(x, columns[edge] * LANES, LANES), zero))
