"""What the cell and chain kernels call on blocks of rows, without returning to Python."""

from typing import Any

from numpy import float32 as f32

from .gemm import TILE_ROWS
from .launch import inlined, kernel
from .native import Bools, Floats, data, linked
from .simd import LANES, load, multiply_add, nonzero_lanes, splat, store, transpose_8x8, where_below

BLOCK_ROWS = 8 * TILE_ROWS  # rows handled together, so that they stay in the first-level cache
BITS = 3 * LANES  # values that `nonzero_bits` looks at
TANH_LIMIT = f32(7.9053111)


@inlined
def vector_tanh(x: Any) -> Any:
    """Within 4e-7 of tanh."""
    x = where_below(TANH_LIMIT, x, TANH_LIMIT, x)
    return tanh_ratio(where_below(x, -TANH_LIMIT, -TANH_LIMIT, x))


@inlined
def tanh_ratio(x: Any) -> Any:
    """A ratio of polynomials that holds up to `TANH_LIMIT`. The coefficients are Eigen's."""
    s = x * x
    top = f32(2.00018790e-13) + s * f32(-2.76076848e-16)
    top = f32(5.12229709e-08) + s * (f32(-8.60467152e-11) + s * top)
    top = f32(4.89352456e-03) + s * (f32(6.37261929e-04) + s * (f32(1.48572236e-05) + s * top))
    bottom = f32(1.18534706e-04) + s * f32(1.19825839e-06)
    bottom = f32(4.89352519e-03) + s * (f32(2.26843463e-03) + s * bottom)
    return x * top / bottom


@kernel
def write_tanh(values: Any, out: Any) -> None:
    """Both must be contiguous."""
    for at in range(0, out.size, LANES):
        count = min(out.size - at, LANES)
        store(out, at, count, vector_tanh(load(values, at, count)))


@inlined
def copy(source: Floats, target: Floats, count: int) -> None:
    for at in range(0, count, LANES):
        store(target, at, count - at, load(source, at, count - at))


@inlined
def copy_active(source: Floats, active: Bools, target: Floats, count: int) -> None:
    """With zeros elsewhere, whatever is stored there."""
    for i in range(count):
        value = source[i]
        target[i] = value if active[i] else f32(0)


@inlined
def load_panel(array: Any, at: int) -> tuple[Any, Any, Any, Any]:
    """Four vectors."""
    a, b = load(array, at, LANES), load(array, at + LANES, LANES)
    return a, b, load(array, at + 2 * LANES, LANES), load(array, at + 3 * LANES, LANES)


@inlined
def store_panel(array: Any, at: int, vectors: Any) -> None:
    for index in range(4):
        store(array, at + index * LANES, LANES, vectors[index])


@inlined
def add(source: Floats, target: Floats, count: int) -> None:
    for at in range(0, count, LANES):
        store(target, at, count - at, load(source, at, count - at) + load(target, at, count - at))


@inlined
def add_column_sums(matrix: Any, sums: Any) -> None:
    """Both must be contiguous along their last axis."""
    for column in range(0, len(sums), LANES):
        width, one = min(len(sums) - column, LANES), splat(f32(1))
        total = load(sums, column, width)
        for row in range(len(matrix)):
            values = load(matrix, row * (matrix.strides[0] // 4) + column, width)
            total = multiply_add(values, one, total)
        store(sums, column, width, total)


@inlined
def nonzero_bits(array: Any, offset: int, count: int) -> int:
    """A bit for each of the next `BITS` values that is not zero, or of just `count` of them."""
    bits = 0
    for lane in range(0, BITS, LANES):
        bits |= nonzero_lanes(load(array, offset + lane, count - lane)) << lane
    return bits


@linked
def transpose_floats(
    rows: int, columns: int, matrix: Floats, down: int, out: Floats, out_down: int
) -> None:
    for i in range(0, rows & -8, 8):
        for j in range(0, columns & -8, 8):
            transpose_8x8(matrix, i * down + j, down, out, j * out_down + i, out_down)
    for i in range(rows):
        for j in range(columns & -8 if i < rows & -8 else 0, columns):
            out[j * out_down + i] = matrix[i * down + j]


@kernel
def transpose(matrix: Any, out: Any) -> None:
    """Write `matrix.T` at the corner of `out`. Both must be contiguous along their last axis."""
    (rows, columns), down = matrix.shape, matrix.strides[0] // 4
    transpose_floats(rows, columns, data(matrix), down, data(out), out.strides[0] // 4)


@kernel
def standardise_rows(values: Any, mean: Any, gain: Any, limit: float, out: Any) -> None:
    for row in range(len(values)):
        for column in range(len(mean)):
            value = (values[row, column] - mean[column]) * gain[column]
            out[row, column] = limit if value > limit else -limit if value < -limit else value
