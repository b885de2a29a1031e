"""Products with a sparse matrix, for float32 on the CPU.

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
    add_sums_8x8,
    load,
    load_first,
    load_splat,
    multiply_add,
    splat,
    store,
    store_folded,
    sum_lanes,
)
from .sparse_layout import BLOCK, WIDE, Runs, pack, tile_width, unpack

_SPARSE_COST = 4  # of a multiply-add here, in dense ones
_WAITING = 64  # edges whose lanes are summed together


def multiply(runs: Runs, values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    """x Aᵀ + bias, where A has `values` at the edges of `runs`."""
    out = x.new_empty(len(x), runs.height)
    offsets = np.zeros(runs.height, np.float32) if bias is None else _array(bias)
    matrix = *runs.indices, _array(_in_order(values, runs)), offsets
    _multiply_tiles(_work(runs, x), *matrix, *_strided(x), out.numpy(), _scratch(x))
    return out


def correlate(runs: Runs, grad: Tensor, x: Tensor) -> Tensor:
    """The entries of gradᵀ x at the edges of `runs`."""
    sums = x.new_zeros(runs.edges)
    operands = *_strided(grad), *_strided(x), len(x), runs.height
    _correlate(_work(runs, x), *runs.indices, *operands, sums.numpy(), _scratch(x, _WAITING))
    return sums if runs.order is None else torch.empty_like(sums).scatter_(0, runs.order, sums)


def _array(tensor: Tensor) -> Any:
    return tensor.contiguous().numpy(force=True)


def _strided(matrix: Tensor) -> tuple[Any, bool]:
    """The matrix's memory as a C array, and whether that array is its transpose."""
    turned = not matrix.is_contiguous() and matrix.T.is_contiguous()
    return _array(matrix.T if turned else matrix), turned


def _in_order(values: Tensor, runs: Runs) -> Tensor:
    return values if runs.order is None else values.detach().index_select(0, runs.order)


def _work(runs: Runs, x: Tensor) -> int:
    return _SPARSE_COST * (runs.edges + 4 * (runs.height + x.shape[1])) * max(len(x), 4)


def _scratch(x: Tensor, spare: int = 0) -> Any:
    """For each thread, a tile of the input, a block of rows and spare ones. Torch aligns it."""
    rows = x.shape[1] + BLOCK + spare
    return x.new_empty(torch.get_num_threads(), rows, tile_width(len(x))).numpy()


@kernel
def _multiply_block(
    begin: int, end: int, rows: Any, starts: Any, columns: Any, values: Any, tile: Any, block: Any
) -> None:
    if tile.shape[1] == WIDE:
        for run in range(begin, end):
            to = rows[run] * WIDE
            a, b, c, d = _load_wide(block, to)
            for edge in range(starts[run], starts[run + 1]):
                weight = load_splat(values, edge)
                p, q, r, s = _load_wide(tile, columns[edge] * WIDE)
                a, b = multiply_add(weight, p, a), multiply_add(weight, q, b)
                c, d = multiply_add(weight, r, c), multiply_add(weight, s, d)
            store(block, to, a)
            store(block, to + LANES, b)
            store(block, to + 2 * LANES, c)
            store(block, to + 3 * LANES, d)
    else:
        for run in range(begin, end):
            # Two sums take turns, so that neither waits for its own last result.
            a, b = load(block, rows[run] * LANES), splat(0.0)
            for edge in range(starts[run], starts[run + 1]):
                inputs = load(tile, columns[edge] * LANES)
                a, b = b, multiply_add(load_splat(values, edge), inputs, a)
            store(block, rows[run] * LANES, multiply_add(splat(1.0), a, b))


@kernel
def _correlate_block(
    begin: int, end: int, rows: Any, starts: Any, columns: Any, tile: Any, block: Any,
    lanes: Any, out: Any,
) -> None:  # fmt: skip
    """Summing an edge's lanes at once would hold up the next edges, so they wait in `lanes`."""
    zero, summed = splat(0.0), np.intp(starts[begin])
    for run in range(begin, end):
        if tile.shape[1] == WIDE:
            a, b, c, d = _load_wide(block, rows[run] * WIDE)
        else:
            a = b = c = d = load(block, rows[run] * LANES)
        edge, stop = np.intp(starts[run]), np.intp(starts[run + 1])
        while edge < stop:
            last = min(stop, summed + _WAITING)
            for e in range(np.uintp(edge), np.uintp(last)):
                if tile.shape[1] == WIDE:
                    p, q, r, s = _load_wide(tile, columns[e] * WIDE)
                    dot = multiply_add(b, q, multiply_add(a, p, zero))
                    dot = multiply_add(d, s, multiply_add(c, r, dot))
                else:
                    dot = multiply_add(a, load(tile, columns[e] * LANES), zero)
                store_folded(lanes, 8 * (np.intp(e) - summed), dot)
            edge = last
            if edge == summed + _WAITING:
                for i in range(0, _WAITING, 8):
                    add_sums_8x8(lanes, 8 * i, out, summed + i)
                summed = edge
    for i in range(np.intp(starts[end]) - summed):
        out[summed + i] += sum_lanes(load_first(lanes, 8 * i, 8))


@inlined
def _load_wide(array: Any, at: int) -> tuple[Any, Any, Any, Any]:
    first, second = load(array, at), load(array, at + LANES)
    return first, second, load(array, at + 2 * LANES), load(array, at + 3 * LANES)


@Threaded
def _multiply_tiles(
    parts: int,
    blocks: Any,
    rows: Any,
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
        features, width, count = scratch.shape[1] - BLOCK, scratch.shape[2], len(blocks) - 1
        tile, block = scratch[part, :features], scratch[part, features:]
        begin, end = share(-(-len(out) // width) * count, 1, np.intp(part), parts)
        for job in range(begin, end):
            sample, index = job // count * width, job % count
            if job == begin or index == 0:
                pack(x, turned, sample, np.intp(0), features, tile)
            first, height = index * BLOCK, min(BLOCK, len(bias) - index * BLOCK)
            for row in range(height):
                for lane in range(0, width, LANES):
                    store(block, row * width + lane, load_splat(bias, first + row))
            start, stop = blocks[index], blocks[index + 1]
            _multiply_block(start, stop, rows, starts, columns, values, tile, block)
            unpack(block, sample, first, height, out)


@Threaded
def _correlate(
    parts: int,
    blocks: Any,
    rows: Any,
    starts: Any,
    columns: Any,
    grad: Any,
    grad_turned: bool,
    x: Any,
    x_turned: bool,
    samples: int,
    outputs: int,
    out: Any,
    scratch: Any,
) -> None:
    # Threads split the rows, never the batch, so each sum has one order.
    for part in prange(parts):
        features, width = scratch.shape[1] - BLOCK - _WAITING, scratch.shape[2]
        tile, block = scratch[part, :features], scratch[part, features:]
        lanes = scratch[part, features + BLOCK :]
        begin, end = share(len(blocks) - 1, 1, np.intp(part), parts)
        for sample in range(0, samples if begin < end else 0, width):
            pack(x, x_turned, sample, np.intp(0), features, tile)
            for index in range(begin, end):
                first = index * BLOCK
                pack(grad, grad_turned, sample, first, min(BLOCK, outputs - first), block)
                start, stop = blocks[index], blocks[index + 1]
                _correlate_block(start, stop, rows, starts, columns, tile, block, lanes, out)
