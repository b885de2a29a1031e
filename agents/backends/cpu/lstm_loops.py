"""The compiled forms of the three recurrences in `lstm`, which gives the equations."""

from typing import Any

import numpy as np
from numba import prange
from numpy import float32 as f32

from .dense import BLOCK_ROWS, TILE_ROWS, fast_tanh, multiply
from .launch import Threaded, inlined, kernel, share

# Envs are independent, so each thread takes its own through the whole sequence and never waits.


@Threaded
def forward(
    parts: int, x: Any, matrix: Any, bias: Any,
    keep: Any, joined: Any, gates: Any, cell: Any, squashed: Any, hidden: Any,
) -> None:  # fmt: skip
    for part in prange(parts):
        first, stop = share(keep.shape[1], TILE_ROWS, np.intp(part), parts)
        for low in range(first, stop, BLOCK_ROWS):
            high = min(low + BLOCK_ROWS, stop)
            for t in range(len(keep)):
                for n in range(low, high):
                    _scale(x[t, n], f32(1), joined[t, n])
                    _scale(hidden[t, n], keep[t, n], joined[t, n, x.shape[2] :])
                multiply(bias, joined[t, low:high], matrix, gates[t, low:high])
                for n in range(low, high):
                    after = cell[t + 1, n], squashed[t, n], hidden[t + 1, n]
                    _activate(gates[t, n], cell[t, n], keep[t, n], after[0], after[1], after[2])


@Threaded
def tangents(
    parts: int, keep: Any, gates: Any, cell: Any, squashed: Any,
    recurrent: Any, dz: Any, dh: Any, dc: Any, out: Any,
) -> None:  # fmt: skip
    for part in prange(parts):
        first, stop = share(keep.shape[1], TILE_ROWS, np.intp(part), parts)
        for low in range(first, stop, BLOCK_ROWS):
            high = min(low + BLOCK_ROWS, stop)
            for t in range(len(keep)):
                for n in range(low, high):
                    _scale(out[t - 1, n] if t else dh[n], keep[t, n], dh[n])
                multiply(dz[t, low:high], dh[low:high], recurrent, dz[t, low:high])
                for n in range(low, high):
                    carry = keep[t, n]
                    _jvp(gates[t, n], cell[t, n], squashed[t, n], carry, dz[t, n], dc[n], out[t, n])


@Threaded
def gradients(
    parts: int, keep: Any, gates: Any, cell: Any, squashed: Any,
    recurrent: Any, d_hidden: Any, dh: Any, dc: Any, dz: Any,
) -> None:  # fmt: skip
    for part in prange(parts):
        first, stop = share(keep.shape[1], TILE_ROWS, np.intp(part), parts)
        for low in range(first, stop, BLOCK_ROWS):
            high = min(low + BLOCK_ROWS, stop)
            for t in range(len(keep) - 1, -1, -1):
                for n in range(low, high):
                    _add(d_hidden[t, n], dh[n])
                    carry = keep[t, n]
                    _vjp(gates[t, n], cell[t, n], squashed[t, n], carry, dh[n], dc[n], dz[t, n])
                multiply(dh[:0], dz[t, low:high], recurrent, dh[low:high])
                for n in range(low, high):
                    if keep[t, n] == 0:
                        _scale(dh[n], f32(0), dh[n])


# Short loops over few arrays, because the compiler vectorises a loop only when it can check
# cheaply that they do not overlap.


@inlined
def _scale(values: Any, factor: Any, out: Any) -> None:
    for j in range(len(values)):
        out[j] = values[j] * factor


@inlined
def _add(values: Any, out: Any) -> None:
    for j in range(len(values)):
        out[j] += values[j]


@inlined
def _quarters(row: Any) -> tuple[Any, Any, Any, Any]:
    size = len(row) // 4
    return row[:size], row[size : 2 * size], row[2 * size : 3 * size], row[3 * size :]


@kernel
def _activate(gates: Any, before: Any, carry: Any, cell: Any, squashed: Any, hidden: Any) -> None:
    i, f, g, o = _quarters(gates)
    for gate in (i, f, o):
        for j in range(len(cell)):
            gate[j] = f32(0.5) + f32(0.5) * fast_tanh(f32(0.5) * gate[j])
    for j in range(len(cell)):
        g[j] = fast_tanh(g[j])
    for j in range(len(cell)):
        cell[j] = f[j] * before[j] * carry + i[j] * g[j]
    for j in range(len(cell)):
        s = fast_tanh(cell[j])
        squashed[j], hidden[j] = s, o[j] * s


@kernel
def _jvp(gates: Any, before: Any, s: Any, carry: Any, dz: Any, dc: Any, dh: Any) -> None:
    one = f32(1)
    i, f, g, o = _quarters(gates)
    di, df, dg, do = _quarters(dz)
    for j in range(len(dc)):
        kept = carry * f[j] * (dc[j] + before[j] * (one - f[j]) * df[j])
        dc[j] = kept + i[j] * (g[j] * (one - i[j]) * di[j] + (one - g[j] * g[j]) * dg[j])
    for j in range(len(dc)):
        dh[j] = o[j] * (s[j] * (one - o[j]) * do[j] + (one - s[j] * s[j]) * dc[j])


@kernel
def _vjp(gates: Any, before: Any, s: Any, carry: Any, dh: Any, dc: Any, dz: Any) -> None:
    one = f32(1)
    i, f, g, o = _quarters(gates)
    di, df, dg, do = _quarters(dz)
    for j in range(len(dc)):
        through = dh[j] * o[j]
        do[j], dc[j] = through * s[j] * (one - o[j]), dc[j] + through * (one - s[j] * s[j])
    for j in range(len(dc)):
        written = dc[j] * i[j]
        di[j], dg[j] = written * g[j] * (one - i[j]), written * (one - g[j] * g[j])
    for j in range(len(dc)):
        kept = dc[j] * carry * f[j]
        df[j], dc[j] = kept * before[j] * (one - f[j]), kept
