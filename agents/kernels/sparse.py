"""Products with a matrix in compressed rows (CSR), for float32 on the CPU.

The batch is taken a tile at a time and turned to [feature, sample] in a scratch buffer that stays
in cache. One weight then meets a whole tile in a few vector instructions, with no gather.
Nothing here checks a shape or an index: `Pattern` does.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from .launch import Threaded, inlined, kernel, share
from .simd import (
    LANES,
    load,
    load_splat,
    multiply_add,
    splat,
    store,
    sum_lanes,
    transpose_8x8,
)

_WIDE = 4 * LANES  # samples in a tile: as many sums as fit in AVX2's registers
_BLOCK = 64  # matrix rows between two transposes
_SPARSE_COST = 4  # of a multiply-add here, in dense ones


def multiply(starts: Any, columns: Any, values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    """x Aᵀ + bias, where row i of A has `values` at `columns[starts[i] : starts[i + 1]]`."""
    (samples, features), outputs = x.shape, len(starts) - 1
    out = x.new_empty(samples, outputs)
    offsets = np.zeros(outputs, np.float32) if bias is None else _array(bias)
    matrix = starts, columns, _array(values), offsets
    work = _work(len(columns), samples, features + outputs)
    if samples <= 2:
        _multiply_vectors(work, *matrix, _array(x), out.numpy())
    else:
        _multiply_tiles(work, *matrix, *_strided(x), out.numpy(), _scratch(samples, features))
    return out


def correlate(starts: Any, columns: Any, grad: Tensor, x: Tensor) -> Tensor:
    """The entries of gradᵀ x at the places that `starts` and `columns` name."""
    samples, features = x.shape
    out = x.new_zeros(len(columns))
    work = _work(len(columns), samples, features + grad.shape[1])
    scratch = _scratch(samples, features)
    _correlate(work, starts, columns, *_strided(grad), *_strided(x), samples, out.numpy(), scratch)
    return out


def take(source: Tensor, places: Tensor) -> Tensor:
    """`source.flatten()[places]`, several times as fast."""
    out = source.new_empty(len(places))
    _take(_array(source).reshape(-1), places.numpy().view(np.uint64), out.numpy())
    return out


def put(values: Tensor, places: Tensor, out: Tensor) -> Tensor:
    """`out.put_(places, values)`, for a contiguous `out`."""
    _put(_array(values), places.numpy().view(np.uint64), out.numpy().reshape(-1))
    return out


def same_bytes(a: Tensor, b: Tensor) -> bool:
    """Whether two CPU tensors of one shape and type are equal, at the speed of memory."""
    return _same(*(_array(tensor).reshape(-1).view(np.uint8) for tensor in (a, b)))


def _array(tensor: Tensor) -> Any:
    return tensor.contiguous().numpy(force=True)


def _strided(matrix: Tensor) -> tuple[Any, bool]:
    """The matrix's memory as a C array, and whether that array is its transpose."""
    turned = not matrix.is_contiguous() and matrix.T.is_contiguous()
    return _array(matrix.T if turned else matrix), turned


def _work(edges: int, samples: int, units: int) -> int:
    return _SPARSE_COST * (edges + 4 * units) * max(samples, 4)


def _scratch(samples: int, features: int) -> Any:
    """For each thread, a tile of the input and then a block of the output. Torch aligns it."""
    shape = torch.get_num_threads(), features + _BLOCK, LANES if samples <= 2 * LANES else _WIDE
    return torch.empty(shape, dtype=torch.float32, device="cpu").numpy()


@kernel
def _same(a: Any, b: Any) -> Any:
    difference = np.uint8(0)
    for i in range(len(a)):
        difference = np.uint8(difference | (a[i] ^ b[i]))
    return difference == 0


@kernel
def _take(source: Any, places: Any, out: Any) -> None:
    for i in range(len(places)):
        out[i] = source[places[i]]


@kernel
def _put(values: Any, places: Any, out: Any) -> None:
    for i in range(len(places)):
        out[places[i]] = values[i]


@kernel
def _transpose(
    source: Any, row: int, column: int, rows: int, columns: int, target: Any, top: int, left: int
) -> None:
    """target[top + j, left + i] = source[row + i, column + j], for i < rows and j < columns."""
    stride, target_stride = source.shape[1], target.shape[1]
    whole_rows, whole_columns = rows & -8, columns & -8
    # Sixteen rows at a time, so that whole cache lines are written.
    for band in range(0, whole_rows, 16):
        for j in range(0, whole_columns, 8):
            for i in range(band, min(band + 16, whole_rows), 8):
                start, to = (row + i) * stride + column + j, (top + j) * target_stride + left + i
                transpose_8x8(source, start, stride, target, to, target_stride)
    for i in range(rows):
        for j in range(whole_columns if i < whole_rows else 0, columns):
            target[top + j, left + i] = source[row + i, column + j]


@kernel
def _pack(x: Any, turned: bool, sample: int, feature: int, features: int, tile: Any) -> None:
    """tile[j, i] = x[sample + i, feature + j], and zero past the end of the batch."""
    width = tile.shape[1]
    count = min(width, x.shape[1 if turned else 0] - sample)
    if count < width:
        for offset in range(0, features * width, LANES):
            store(tile, offset, splat(0.0))
    if turned:
        for j in range(features):
            source, target = x[feature + j, sample:], tile[j]
            for i in range(count):
                target[i] = source[i]
    else:
        _transpose(x, sample, feature, count, features, tile, np.intp(0), np.intp(0))


@kernel
def _multiply_block(
    starts: Any, columns: Any, values: Any, bias: Any, first: int, rows: int, tile: Any, block: Any
) -> None:
    for i in range(rows):
        start, stop = starts[first + i], starts[first + i + 1]
        a = b = c = d = load_splat(bias, first + i)
        if tile.shape[1] == _WIDE:
            for edge in range(start, stop):
                weight, at = load_splat(values, edge), columns[edge] * _WIDE
                a = multiply_add(weight, load(tile, at), a)
                b = multiply_add(weight, load(tile, at + LANES), b)
                c = multiply_add(weight, load(tile, at + 2 * LANES), c)
                d = multiply_add(weight, load(tile, at + 3 * LANES), d)
            store(block, i * _WIDE, a)
            store(block, i * _WIDE + LANES, b)
            store(block, i * _WIDE + 2 * LANES, c)
            store(block, i * _WIDE + 3 * LANES, d)
        else:
            # Two sums take turns, so that neither waits for its own last result.
            b = splat(0.0)
            for edge in range(start, stop):
                inputs = load(tile, columns[edge] * LANES)
                a, b = b, multiply_add(load_splat(values, edge), inputs, a)
            store(block, i * LANES, multiply_add(splat(1.0), a, b))


@kernel
def _correlate_block(
    starts: Any, columns: Any, first: int, rows: int, tile: Any, block: Any, out: Any
) -> None:
    zero = splat(0.0)
    for i in range(rows):
        start, stop = starts[first + i], starts[first + i + 1]
        if tile.shape[1] == _WIDE:
            a, b = load(block, i * _WIDE), load(block, i * _WIDE + LANES)
            c, d = load(block, i * _WIDE + 2 * LANES), load(block, i * _WIDE + 3 * LANES)
            for edge in range(start, stop):
                at = columns[edge] * _WIDE
                total = multiply_add(a, load(tile, at), zero)
                total = multiply_add(b, load(tile, at + LANES), total)
                total = multiply_add(c, load(tile, at + 2 * LANES), total)
                total = multiply_add(d, load(tile, at + 3 * LANES), total)
                out[edge] += sum_lanes(total)
        else:
            a = load(block, i * LANES)
            for edge in range(start, stop):
                out[edge] += sum_lanes(multiply_add(a, load(tile, columns[edge] * LANES), zero))


@inlined
def _count(total: int, size: int) -> int:
    return -(-total // size)


@Threaded
def _multiply_vectors(
    parts: int, starts: Any, columns: Any, values: Any, bias: Any, x: Any, out: Any
) -> None:
    for part in prange(parts):
        first, last = share(len(bias), LANES, np.intp(part), parts)
        for sample in range(len(x)):
            for row in range(first, last):
                total = bias[row]
                for edge in range(starts[row], starts[row + 1]):
                    total += values[edge] * x[sample, columns[edge]]
                out[sample, row] = total


@Threaded
def _multiply_tiles(
    parts: int,
    starts: Any,
    columns: Any,
    values: Any,
    bias: Any,
    x: Any,
    turned: bool,
    out: Any,
    scratch: Any,
) -> None:
    for part in prange(parts):
        features, width = scratch.shape[1] - _BLOCK, scratch.shape[2]
        tile, block, zero = scratch[part, :features], scratch[part, features:], np.intp(0)
        blocks = _count(len(bias), _BLOCK)
        begin, end = share(_count(len(out), width) * blocks, 1, np.intp(part), parts)
        for job in range(begin, end):
            sample, first = job // blocks * width, job % blocks * _BLOCK
            if job == begin or first == 0:
                _pack(x, turned, sample, zero, features, tile)
            rows = min(_BLOCK, len(bias) - first)
            _multiply_block(starts, columns, values, bias, first, rows, tile, block)
            _transpose(block, zero, zero, rows, min(width, len(out) - sample), out, sample, first)


@Threaded
def _correlate(
    parts: int,
    starts: Any,
    columns: Any,
    grad: Any,
    grad_turned: bool,
    x: Any,
    x_turned: bool,
    samples: int,
    out: Any,
    scratch: Any,
) -> None:
    # Threads split the rows, never the batch, so each sum has one order.
    for part in prange(parts):
        features, width = scratch.shape[1] - _BLOCK, scratch.shape[2]
        tile, block = scratch[part, :features], scratch[part, features:]
        begin, end = share(len(starts) - 1, LANES, np.intp(part), parts)
        for sample in range(0, samples, width):
            _pack(x, x_turned, sample, np.intp(0), features, tile)
            for first in range(begin, end, _BLOCK):
                rows = min(_BLOCK, end - first)
                _pack(grad, grad_turned, sample, first, rows, block)
                _correlate_block(starts, columns, first, rows, tile, block, out)
