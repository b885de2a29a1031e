"""One pass over a sparse matrix, which gives a layer's outputs or all of its gradients.

The batch is taken a tile of samples at a time, as [feature, sample]. One weight then meets a whole
tile in a few vector instructions, with no gather. An operand is either stored as such tiles, or is
an ordinary [sample, feature] matrix that is turned in cache on its way in or out.
Arrays are flat, and nothing here checks a shape or an index.
"""

from typing import Any

import numpy as np
from numpy import float32 as f32

from .dense import load_panel, store_panel, write_tanh
from .launch import Threaded, inlined, kernel, share
from .simd import LANES, load, load_splat, multiply_add, splat, store, sum_lanes, transpose_16x16

WIDE = 4 * LANES  # samples in a tile: as many sums as fit in AVX2's registers
BLOCK = 256  # rows of the matrix that are turned together, in runs long enough to be prefetched
IDENTITY, RELU, TANH = range(3)


@Threaded
def sweep(
    part: int, parts: int, matrix: Any, operands: Any, is_tiled: Any, sizes: Any, activation: int,
    rooms: Any,
) -> None:  # fmt: skip
    """`out = activation(x Aᵀ + bias)`, or with a `partner` the pass backward through Aᵀ.

    Then `out` is x Aᵀ times the activation's slope where it gave `partner`. `sums` gains the
    entries of partnerᵀ x at the edges, and `totals` the sums of x. `out` and `totals` may be empty.
    """
    starts, columns, values, bias, sums, totals = matrix
    (x, partner, out), (samples, features, width) = operands, sizes
    height, room, scratch = len(starts) - 1, BLOCK * width, rooms[part][line_start(rooms[part]) :]
    tiles, padded = -(-samples // width), -(-height // LANES) * LANES
    for index in range(tiles):
        if len(partner):  # threads split the rows, never the batch, so each sum has one order
            first, stop = share(height, LANES, part, parts)
        else:
            first, stop = share(tiles * padded, LANES, part, parts)
            first, stop = max(first - index * padded, 0), min(stop - index * padded, height)
        if first >= stop:
            continue
        sample, count = index * width, min(samples - index * width, width)
        tile = x[sample * features :] if is_tiled[0] else scratch[2 * room :]
        if not is_tiled[0]:
            _pack(x[sample * features :], features, count, features, tile, width)
        if first == 0:
            _add_totals(tile, width, totals)
        for row in range(first, stop, BLOCK):
            rows = min(stop - row, BLOCK)
            tiled, flat = sample * height + row * width, sample * height + row
            block = out[tiled:] if is_tiled[2] else scratch[:room]
            edges = starts[row : row + rows + 1]
            if len(partner):
                held = partner[tiled:] if is_tiled[1] else scratch[room:]
                if not is_tiled[1]:
                    _pack(partner[flat:], height, count, rows, held, width)
                _pull_rows(edges, columns, values, tile, held, width, block, sums)
                _scale_by_slope(activation, held, block[: rows * width])
            else:
                _multiply_rows(edges, columns, values, bias[row:], tile, width, block)
                _activate(activation, block[: rows * width])
            if len(out) and not is_tiled[2]:
                _transpose(block, width, rows, count, out[flat:], height)


@kernel
def line_start(array: Any) -> Any:
    """Where its first whole cache line starts."""
    return -np.intp(array.ctypes.data) // 4 % LANES


@inlined
def _pack(source: Any, stride: int, samples: int, features: int, tile: Any, width: int) -> None:
    if samples < width:
        _clear(tile[: features * width])
    _transpose(source, stride, samples, features, tile, width)


@kernel
def _transpose(source: Any, stride: int, rows: int, columns: int, out: Any, step: int) -> None:
    down, across, is_packing = rows // LANES, columns // LANES, stride > step
    for outer in range(down if is_packing else across):
        for inner in range(across if is_packing else down):  # along the longer lines
            i, j = (outer, inner) if is_packing else (inner, outer)
            transpose_16x16(
                source, (i * stride + j) * LANES, stride, out, (j * step + i) * LANES, step
            )
    for i in range(0 if columns % LANES else rows & -LANES, rows):
        for j in range(columns & -LANES if i < rows & -LANES else 0, columns):
            out[np.uintp(j * step + i)] = source[np.uintp(i * stride + j)]


@kernel
def _multiply_rows(
    starts: Any, columns: Any, values: Any, bias: Any, x: Any, width: int, out: Any
) -> None:
    for row in range(len(starts) - 1):
        a = b = c = d = load_splat(bias, row) if len(bias) else splat(0.0)
        if width == WIDE:
            for edge in range(starts[row], starts[row + 1]):
                weight = load_splat(values, edge)
                p, q, r, s = load_panel(x, columns[edge] * WIDE)
                a, b = multiply_add(weight, p, a), multiply_add(weight, q, b)
                c, d = multiply_add(weight, r, c), multiply_add(weight, s, d)
            store_panel(out, row * WIDE, (a, b, c, d))
        else:
            b = splat(0.0)  # two sums take turns, so that neither waits for its own last result
            for edge in range(starts[row], starts[row + 1]):
                inputs = load(x, columns[edge] * LANES, LANES)
                a, b = b, multiply_add(load_splat(values, edge), inputs, a)
            store(out, row * LANES, LANES, multiply_add(splat(1.0), a, b))


@kernel
def _pull_rows(
    starts: Any, columns: Any, values: Any, x: Any, partner: Any, width: int, out: Any, sums: Any
) -> None:
    """Loads bound both products, so each load of `x` serves the two."""
    for row in range(len(starts) - 1):
        a = b = c = d = zero = splat(0.0)
        if width == WIDE:
            e, f, g, h = load_panel(partner, row * WIDE)
            for edge in range(starts[row], starts[row + 1]):
                weight = load_splat(values, edge)
                p, q, r, s = load_panel(x, columns[edge] * WIDE)
                a, b = multiply_add(weight, p, a), multiply_add(weight, q, b)
                c, d = multiply_add(weight, r, c), multiply_add(weight, s, d)
                dot = multiply_add(f, q, multiply_add(e, p, zero))
                sums[edge] += sum_lanes(multiply_add(h, s, multiply_add(g, r, dot)))
            store_panel(out, row * WIDE, (a, b, c, d))
        else:
            e = load(partner, row * LANES, LANES)
            for edge in range(starts[row], starts[row + 1]):
                p = load(x, columns[edge] * LANES, LANES)
                a, b = b, multiply_add(load_splat(values, edge), p, a)
                sums[edge] += sum_lanes(multiply_add(e, p, zero))
            store(out, row * LANES, LANES, multiply_add(splat(1.0), a, b))


@kernel
def _add_totals(tile: Any, width: int, totals: Any) -> None:
    for row in range(len(totals)):
        total = splat(0.0)
        for at in range(row * width, (row + 1) * width, LANES):
            total = multiply_add(load(tile, at, LANES), splat(1.0), total)
        totals[row] += sum_lanes(total)


@kernel
def _activate(activation: int, values: Any) -> None:
    if activation == RELU:
        for i in range(len(values)):
            values[i] = f32(0) if values[i] < 0 else values[i]
    elif activation == TANH:
        write_tanh(values, values)


@kernel
def _scale_by_slope(activation: int, outputs: Any, values: Any) -> None:
    if activation == RELU:
        for i in range(len(values)):
            values[i] = f32(0) if outputs[i] <= 0 else values[i]
    elif activation == TANH:
        for i in range(len(values)):
            values[i] *= f32(1) - outputs[i] * outputs[i]


@kernel
def take(source: Any, places: Any, out: Any) -> None:
    for i in range(len(places)):
        out[i] = source[places[i]]


@kernel
def put(source: Any, places: Any, out: Any) -> None:
    _clear(out)
    for i in range(len(places)):
        out[places[i]] = source[i]


@inlined
def _clear(values: Any) -> None:
    for i in range(len(values)):
        values[i] = 0
