"""The compiled form of the three recurrences in `cell`, which gives the equations.

Envs are independent, so each thread takes its own through the whole sequence and never waits.
Gates and their derivatives live only in the cache. A row of `blocks` bounds the rows and the
columns of a part of the matrix that is not zero. Nothing here checks a shape.
"""

# pyright: reportCallIssue=false
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy import float32 as f32
from torch import Tensor

from ..rule import Rule
from .chain import aligned
from .dense import BLOCK_ROWS, transpose
from .gemm import TILE_ROWS, multiply
from .launch import Threaded, inlined, kernel, share
from .rule_code import apply, compiled
from .simd import LANES

# Gradients are summed over pieces that depend on the batch alone, and never on the thread count.
_ENVS_PER_PIECE, _MOST_PIECES = 4 * TILE_ROWS, 16
_NOTHING = np.empty((0, 0, 0), f32)


def padded(columns: int) -> int:
    """An odd number of cache lines, so that a matrix's rows don't evict one another."""
    return (-(-columns // LANES) | 1) * LANES


class CompiledLoops:
    """For float32 on the CPU. Its methods are those of `cell.TorchLoops`."""

    def __init__(self, rule: Rule, blocks: Any, matrix: Tensor, constants: Tensor) -> None:
        self._code, self._blocks = compiled(rule), np.array(blocks)
        self._matrix, self._constants = _array(matrix), _array(constants).ravel()

    def run(self, x: Tensor, keep: Tensor, states: Tensor, is_traced: bool) -> None:
        steps, envs = keep.shape
        saved = aligned(steps if is_traced else 1, envs, self._code.saved * states.shape[-1])
        self._trace = self._constants, _array(x), _array(keep), states.numpy(), saved
        self._scratch, self._work = self._new_scratch(envs), keep.numel() * self._matrix.size
        fixed = self._code.step, self._blocks, self._matrix
        forward(self._work, *fixed, *self._scratch, *self._trace)

    def stepper(self, states: np.ndarray) -> Callable[[np.ndarray], None]:
        """A function that takes x, and writes `states[:, 1]` from `states[:, 0]`."""
        envs, units = states.shape[2:]
        fixed = self._code.step, self._blocks, self._matrix, *self._new_scratch(envs)
        trace = np.ones((1, envs), f32), states, aligned(1, envs, self._code.saved * units)
        work = envs * self._matrix.size
        return lambda x: forward(work, *fixed, self._constants, x[None], *trace)

    def jvp(
        self, dx: Tensor | None, d_state: Tensor, d_matrix: Tensor, d_constants: Tensor, out: Tensor
    ) -> None:
        fixed = self._code.tangent, self._blocks, self._matrix, *self._scratch, *self._trace
        given = (
            _NOTHING if dx is None else _array(dx),
            _array(d_matrix),
            _array(d_constants).ravel(),
        )
        tangents(2 * self._work, *fixed, *given, d_state.numpy(), out.numpy())

    def vjp(self, d_states: Tensor, d_state: Tensor, dx: Tensor | None) -> tuple[Tensor, Tensor]:
        fixed = self._code.gradient, self._blocks, self._transposed, *self._scratch, *self._trace
        pieces = len(self._scratch[0])
        sums = [aligned(pieces, *each.shape) for each in (self._constants, self._matrix)]
        for each in sums:
            each.fill(0)
        given = _array(d_states), d_state.numpy(), _NOTHING if dx is None else dx.numpy()
        gradients(2 * self._work, *fixed, *given, *sums)
        d_constants, d_matrix = (torch.from_numpy(each.sum(0)) for each in sums)
        return d_matrix, d_constants.view(-1, d_state.shape[-1])

    @cached_property
    def _transposed(self) -> np.ndarray:
        transpose(self._matrix, out := aligned(self._matrix.shape[1], padded(len(self._matrix))))
        return out

    def _new_scratch(self, envs: int) -> tuple[np.ndarray, np.ndarray]:
        """Rows of [h, 1, x] and of gates, for each piece."""
        shape = min(max(-(-envs // _ENVS_PER_PIECE), 1), _MOST_PIECES), 2 * BLOCK_ROWS
        return aligned(*shape, padded(len(self._matrix))), aligned(*shape, self._matrix.shape[1])


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.contiguous().numpy()


@Threaded
def forward(
    part: int, parts: int, rule: int, blocks: Any, matrix: Any, joined: Any, gates: Any,
    constants: Any, x: Any, keep: Any, states: Any, saved: Any,
) -> None:  # fmt: skip
    for piece in range(part, len(gates), parts):
        first, stop = share(keep.shape[1], TILE_ROWS, piece, len(gates))
        for low in range(first, stop, BLOCK_ROWS):
            high = min(low + BLOCK_ROWS, stop)
            rows, z = joined[part, : high - low], gates[part, : high - low]
            for t in range(len(keep)):
                before, carry = states[:, t, low:high], keep[t, low:high]
                _join(blocks, states[0, t, low:high], carry, x[t, low:high], rows)
                _product(blocks, rows, matrix, z)
                after, kept = states[:, t + 1, low:high], saved[t % len(saved), low:high]
                apply(rule, states.shape[3], carry, (constants, before, after, kept, z))


@Threaded
def tangents(
    part: int, parts: int, rule: int, blocks: Any, matrix: Any, joined: Any, gates: Any,
    constants: Any, x: Any, keep: Any, states: Any, saved: Any,
    dx: Any, d_matrix: Any, d_constants: Any, d_state: Any, out: Any,
) -> None:  # fmt: skip
    fed, width, start, end = _bounds(blocks, x)
    for piece in range(part, len(gates), parts):
        first, stop = share(keep.shape[1], TILE_ROWS, piece, len(gates))
        for low in range(first, stop, BLOCK_ROWS):
            high = min(low + BLOCK_ROWS, stop)
            rows, dz = joined[part, : high - low], gates[part, : high - low]
            d, of_x, of_h = d_state[:, low:high], dz[:, :width], dz[:, start:end]
            for t in range(len(keep)):
                before, carry = states[:, t, low:high], keep[t, low:high]
                _join(blocks, states[0, t, low:high], carry, x[t, low:high], rows)
                _product(blocks, rows, d_matrix, dz)
                _clear(d, carry)
                if fed:
                    multiply(of_h, d[0], matrix[:fed, start:end], of_h)
                if len(dx):
                    multiply(of_x, dx[t, low:high], matrix[fed + 1 :], of_x)
                after, kept = states[:, t + 1, low:high], saved[t, low:high]
                operands = constants, before, after, kept, dz, d_constants, d
                apply(rule, states.shape[3], carry, operands)
                for s in range(len(out)):
                    _add(d_state[s, low:high], False, out[s, t, low:high])


@Threaded
def gradients(
    part: int, parts: int, rule: int, blocks: Any, transposed: Any, joined: Any, gates: Any,
    constants: Any, x: Any, keep: Any, states: Any, saved: Any,
    d_states: Any, d_state: Any, dx: Any, d_constants: Any, d_matrix: Any,
) -> None:  # fmt: skip
    fed, width, start, end = _bounds(blocks, x)
    for piece in range(part, len(gates), parts):
        first, stop = share(keep.shape[1], TILE_ROWS, piece, len(gates))
        for low in range(first, stop, BLOCK_ROWS):
            high, used = min(low + BLOCK_ROWS, stop), 0
            d = d_state[:, low:high]
            for t in range(len(keep) - 1, -1, -1):
                before, carry = states[:, t, low:high], keep[t, low:high]
                rows, dz = joined[part, used:], gates[part, used : used + high - low]
                _join(blocks, states[0, t, low:high], carry, x[t, low:high], rows)
                for s in range(len(d_states)):
                    _add(d_states[s, t, low:high], True, d_state[s, low:high])
                after, kept = states[:, t + 1, low:high], saved[t, low:high]
                operands = constants, before, after, kept, dz, d_constants[piece], d
                apply(rule, states.shape[3], carry, operands)
                if fed:
                    multiply(d[0], dz[:, start:end], transposed[start:end], d[0])
                if len(dx):
                    multiply(dz[:0], dz[:, :width], transposed[:, fed + 1 :], dx[t, low:high])
                _clear(d, carry)
                used += high - low
                if t == 0 or used + high - low > gates.shape[1]:  # several steps at a time
                    _correlate(blocks, joined[part, :used], gates[part, :used], d_matrix[piece])
                    used = 0


@inlined
def _bounds(blocks: Any, x: Any) -> tuple[int, int, int, int]:
    """The units fed back, the end of the gates that x drives, and the range that h drives."""
    return blocks[0, 1] - 1 - x.shape[-1], blocks[0, 3], blocks[-1, 2], blocks[-1, 3]


@kernel
def _join(blocks: Any, h: Any, keep: Any, x: Any, out: Any) -> None:
    fed = _bounds(blocks, x)[0]
    for n in range(len(keep)):
        row, carry, inputs = out[n], keep[n], out[n, fed + 1 :]
        for j in range(fed):
            row[j] = h[n, j] * carry
        row[fed] = 1
        for j in range(x.shape[1]):
            inputs[j] = x[n, j]


@kernel
def _product(blocks: Any, joined: Any, matrix: Any, out: Any) -> None:
    for b in range(len(blocks)):
        rows, columns = slice(blocks[b, 0], blocks[b, 1]), slice(blocks[b, 2], blocks[b, 3])
        multiply(out[:0], joined[:, rows], matrix[rows, columns], out[:, columns])


@kernel
def _correlate(blocks: Any, joined: Any, dz: Any, sums: Any) -> None:
    for b in range(len(blocks)):
        rows, columns = slice(blocks[b, 0], blocks[b, 1]), slice(blocks[b, 2], blocks[b, 3])
        multiply(sums[rows, columns], joined[:, rows].T, dz[:, columns], sums[rows, columns])


@kernel
def _clear(state: Any, keep: Any) -> None:
    for n in range(len(keep)):
        if keep[n] != 1:
            for s in range(len(state)):
                for j in range(state.shape[2]):
                    state[s, n, j] *= keep[n]


@kernel
def _add(values: Any, accumulates: bool, out: Any) -> None:
    for n in range(len(out)):
        for j in range(out.shape[1]):
            out[n, j] = out[n, j] + values[n, j] if accumulates else values[n, j]
