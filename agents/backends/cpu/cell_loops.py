"""The compiled form of the three recurrences in `cell`, which gives the equations.

Envs are independent, so each thread takes its own through the whole sequence and never waits.
Gates and their derivatives live only in the cache. Nothing here checks a shape.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from numpy import float32 as f32
from torch import Tensor

from ..rule import Rule
from .chain import ENVS_PER_PIECE, aligned, cut, whole_vectors, zeros
from .dense import BLOCK_ROWS, add, copy, transpose
from .gemm import FROM_ZERO, gemm
from .launch import in_parallel, inlined, team
from .native import Floats, Structs, call, routine
from .rule_code import compiled
from .simd import LANES, load, splat, store

_HELD = 2 * BLOCK_ROWS  # rows of [h, 1, x] and of gates


class Block(NamedTuple):
    """A part of the matrix that is not zero. The first is fed by x, and the last by h."""

    top: int
    bottom: int
    left: int
    right: int


class Cell(NamedTuple):
    step: int  # the addresses of a `RuleCode`
    tangent: int
    gradient: int
    blocks: Annotated[Any, Block]
    block_count: int
    fed: int  # the units that feed back
    inputs: int
    units: int
    parts: int  # of the state
    saved: int  # floats for each env and step
    constants: Floats
    constant_count: int
    matrix: Floats
    width: int
    transposed: Floats
    height: int  # padded


class Sequences(NamedTuple):
    """Arrays as `cell` shapes them. One that may be missing has a count or a flag."""

    steps: int
    x: Floats
    keep: Floats
    states: Floats
    saved: Floats
    saved_steps: int  # all of them, or 1
    scratch: Floats  # for each part
    # For derivatives:
    dx: Floats
    has_dx: int
    d_state: Floats  # [part, env, unit], which is carried
    d_states: Floats
    d_parts: int
    d_matrix: Floats  # with the constants' after it. A gradient has one for each piece.


Cells = Annotated[Any, Cell]
Traces = Annotated[Any, Sequences]


def padded(columns: int) -> int:
    """An odd number of cache lines, so that a matrix's rows don't evict one another."""
    return (-(-columns // LANES) | 1) * LANES


class CompiledLoops:
    """For float32 on the CPU. Its methods are those of `cell.TorchLoops`."""

    def __init__(
        self, rule: Rule, blocks: Any, fed: int, matrix: Tensor, constants: Tensor
    ) -> None:
        code, self.matrix, self.constants = compiled(rule), _array(matrix), _array(constants)
        (rows, width), units = matrix.shape, constants.shape[1]
        self.saved, self.size = code.saved * units, matrix.numel() + constants.numel()
        self._room, self._transposed = _HELD * (padded(rows) + width), None
        self.fields: dict[str, Any] = {
            "step": code.step,
            "tangent": code.tangent,
            "gradient": code.gradient,
        }
        self.fields |= {
            "blocks": Structs(Block, *(Block(*each)._asdict() for each in blocks)),
            "block_count": len(blocks), "fed": fed, "inputs": rows - 1 - fed, "units": units,
            "parts": len(rule.state), "saved": self.saved, "constants": self.constants,
            "constant_count": constants.numel(), "matrix": self.matrix, "width": width,
            "height": padded(rows),
        }  # fmt: skip
        self._cell = Structs(Cell, self.fields)

    def scratch(self, parts: int) -> np.ndarray:
        return aligned(parts, self._room)

    def run(self, x: Tensor, keep: Tensor, states: Tensor, is_traced: bool) -> None:
        self._start(_array(x), _array(keep), states.numpy(), is_traced)
        self._launcher(forward, 1)()

    def stepper(self, states: np.ndarray) -> Callable[[np.ndarray], None]:
        """A function that takes x, and writes `states[:, 1]` from `states[:, 0]`."""
        envs = states.shape[2]
        self._start(x := aligned(1, envs, self.fields["inputs"]), np.ones((1, envs), f32), states)
        launch = self._launcher(forward, 1)

        def step(given: np.ndarray) -> None:
            x[0] = given
            launch()

        return step

    def jvp(
        self, dx: Tensor | None, d_state: Tensor, d_matrix: Tensor, d_constants: Tensor, out: Tensor
    ) -> None:
        both = torch.cat([d_matrix.flatten(), d_constants.flatten()]).numpy()
        self._differentiate(tangents, dx, d_state, out, both)

    def vjp(self, d_states: Tensor, d_state: Tensor, dx: Tensor | None) -> tuple[Tensor, Tensor]:
        if self._transposed is None:
            self._transposed = zeros(self.matrix.shape[1], self.fields["height"])
            transpose(self.matrix, self._transposed)
            self._cell.set(transposed=self._transposed)
        sums = aligned(cut.py_func(self._envs, ENVS_PER_PIECE)[1], whole_vectors(self.size))
        self._differentiate(gradients, dx, d_state, d_states, sums)
        total = torch.from_numpy(sums[0] if len(sums) == 1 else sums.sum(0))
        d_matrix, d_constants = total[: self.size].tensor_split([self.matrix.size])
        return d_matrix.view(self.matrix.shape), d_constants.view(self.constants.shape)

    def _start(self, x: np.ndarray, keep: np.ndarray, states: Any, is_traced: bool = False) -> None:
        self._steps, self._envs = keep.shape
        saved = aligned(self._steps if is_traced else 1, self._envs, self.saved)
        fields = {"x": x, "keep": keep, "states": states, "saved": saved}
        self._trace = Structs(Sequences, fields | {"steps": len(keep), "saved_steps": len(saved)})

    def _differentiate(
        self, loop: Any, dx: Any, d_state: Any, d_states: Any, d_matrix: Any
    ) -> None:
        """Whatever the loop writes is contiguous already."""
        self._trace.set(d_state=_array(d_state), d_states=_array(d_states), d_parts=len(d_states))
        self._trace.set(d_matrix=d_matrix, has_dx=dx is not None)
        if dx is not None:
            self._trace.set(dx=_array(dx))
        self._launcher(loop, 2)()

    def _launcher(self, loop: Any, passes: int) -> Callable[[], None]:
        parts, threads = team(passes * self._steps * self._envs * self.matrix.size)
        parts = min(parts, cut.py_func(self._envs, ENVS_PER_PIECE)[1])
        cell, trace, sizes = self._cell, self._trace, (self._envs, parts, threads)
        trace.set(scratch=self.scratch(parts))
        return lambda: _all_pieces(loop.address, cell.address, trace.address, *sizes)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.contiguous().numpy()


@inlined
def _some_pieces(part: int, parts: int, loop: int, cells: Cells, traces: Traces, envs: int) -> None:
    size, pieces = cut(envs, ENVS_PER_PIECE)
    for piece in range(part, pieces, parts):
        call(loop, (cells, traces, envs, piece * size, min((piece + 1) * size, envs), piece, part))


@routine
def _all_pieces(
    loop: int, cells: Cells, traces: Traces, envs: int, parts: int, threads: int
) -> None:
    in_parallel(_some_pieces, parts, threads, (loop, cells, traces, envs))


@inlined
def sum_size(cells: Cells) -> int:
    """Of one piece's gradient, in whole vectors."""
    size = (cells[0].fed + 1 + cells[0].inputs) * cells[0].width + cells[0].constant_count
    return size + -size % LANES


@inlined
def _scratch(cells: Cells, traces: Traces, part: int) -> tuple[Floats, Floats]:
    joined = traces[0].scratch + part * _HELD * (cells[0].height + cells[0].width)
    return joined, joined + _HELD * cells[0].height


@inlined
def _traced(cells: Cells, traces: Traces, envs: int, t: int, low: int, rows: int) -> Any:
    """The arguments with which every `RuleCode` starts."""
    cell, trace, units = cells[0], traces[0], cells[0].units
    before, by_part = trace.states + (t * envs + low) * units, (trace.steps + 1) * envs * units
    saved = trace.saved + (t % trace.saved_steps * envs + low) * cell.saved
    return (
        units, rows, trace.keep + (t * envs + low), cell.constants, units, 0,
        before, by_part, units, before + envs * units, by_part, units, saved, units, cell.saved,
    )  # fmt: skip


@inlined
def _join(cells: Cells, traces: Traces, at: int, rows: int, out: Floats) -> None:
    """[h, 1, x], for the rows from `at` of all the steps and envs."""
    cell, trace = cells[0], traces[0]
    for n in range(rows):
        row, h = out + n * cell.height, trace.states + (at + n) * cell.units
        for j in range(0, cell.fed, LANES):
            store(row, j, LANES, load(h, j, cell.fed - j) * trace.keep[at + n])
        row[cell.fed] = 1
        copy(trace.x + (at + n) * cell.inputs, row + (cell.fed + 1), cell.inputs)


@inlined
def _product(cells: Cells, rows: int, joined: Floats, matrix: Floats, out: Floats) -> None:
    height, width = cells[0].height, cells[0].width
    for index in range(cells[0].block_count):
        top, bottom, left, right = cells[0].blocks[index]
        a, b, z = joined + top, matrix + (top * width + left), out + left
        gemm(rows, right - left, bottom - top, z, FROM_ZERO, a, height, 1, b, width, z, width)


@inlined
def _clear(cells: Cells, state: Floats, envs: int, keep: Floats, rows: int) -> None:
    units = cells[0].units
    for n in range(rows):
        for s in range(cells[0].parts if keep[n] != 1 else 0):
            row = state + (s * envs + n) * units
            for j in range(0, units, LANES):
                store(row, j, units - j, load(row, j, units - j) * keep[n])


# Each loop takes the envs from `first` to `stop`, of sequences that hold `envs`.


@routine
def forward(
    cells: Cells, traces: Traces, envs: int, first: int, stop: int, piece: int, part: int
) -> None:
    cell, trace = cells[0], traces[0]
    joined, gates = _scratch(cells, traces, part)
    for low in range(first, stop, BLOCK_ROWS):
        rows = min(BLOCK_ROWS, stop - low)
        for t in range(trace.steps):
            _join(cells, traces, t * envs + low, rows, joined)
            _product(cells, rows, joined, cell.matrix, gates)
            given = _traced(cells, traces, envs, t, low, rows)
            call(cell.step, (*given, gates, cell.units, cell.width))


@routine
def tangents(
    cells: Cells, traces: Traces, envs: int, first: int, stop: int, piece: int, part: int
) -> None:
    cell, trace = cells[0], traces[0]
    joined, dz = _scratch(cells, traces, part)
    fed, inputs, units, width = cell.fed, cell.inputs, cell.units, cell.width
    _, _, left, right = cell.blocks[cell.block_count - 1]
    d_constants, of_x = trace.d_matrix + (fed + 1 + inputs) * width, cell.blocks[0].right
    for low in range(first, stop, BLOCK_ROWS):
        rows, d, of_h = min(BLOCK_ROWS, stop - low), trace.d_state + low * units, dz + left
        for t in range(trace.steps):
            at = t * envs + low
            _join(cells, traces, at, rows, joined)
            _product(cells, rows, joined, trace.d_matrix, dz)
            _clear(cells, d, envs, trace.keep + at, rows)
            if fed:
                below = cell.matrix + left
                gemm(rows, right - left, fed, of_h, width, d, units, 1, below, width, of_h, width)
            if trace.has_dx:
                dx, below = trace.dx + at * inputs, cell.matrix + (fed + 1) * width
                gemm(rows, of_x, inputs, dz, width, dx, inputs, 1, below, width, dz, width)
            flows = dz, units, width, d_constants, units, 0, d, envs * units, units
            call(cell.tangent, (*_traced(cells, traces, envs, t, low, rows), *flows))
            for s in range(trace.d_parts):
                out = trace.d_states + (s * trace.steps * envs + at) * units
                copy(d + s * envs * units, out, rows * units)


@routine
def gradients(
    cells: Cells, traces: Traces, envs: int, first: int, stop: int, piece: int, part: int
) -> None:
    cell, trace = cells[0], traces[0]
    joined, gates = _scratch(cells, traces, part)
    fed, inputs, units, width, height = cell.fed, cell.inputs, cell.units, cell.width, cell.height
    _, _, left, right = cell.blocks[cell.block_count - 1]
    size, of_x = sum_size(cells), cell.blocks[0].right
    d_matrix = trace.d_matrix + piece * size
    d_constants = d_matrix + (fed + 1 + inputs) * width
    for at in range(0, size, LANES):
        store(d_matrix, at, LANES, splat(f32(0)))
    for low in range(first, stop, BLOCK_ROWS):
        rows, d, used = min(BLOCK_ROWS, stop - low), trace.d_state + low * units, 0
        for t in range(trace.steps - 1, -1, -1):
            at, dz = t * envs + low, gates + used * width
            _join(cells, traces, at, rows, joined + used * height)
            for s in range(trace.d_parts):
                source = trace.d_states + (s * trace.steps * envs + at) * units
                add(source, d + s * envs * units, rows * units)
            flows = dz, units, width, d_constants, units, 0, d, envs * units, units
            call(cell.gradient, (*_traced(cells, traces, envs, t, low, rows), *flows))
            if fed:
                above = cell.transposed + left * height
                of_h, depth = dz + left, right - left
                gemm(rows, units, depth, d, units, of_h, width, 1, above, height, d, units)
            if trace.has_dx:
                dx, above = trace.dx + at * inputs, cell.transposed + (fed + 1)
                gemm(rows, inputs, of_x, dx, FROM_ZERO, dz, width, 1, above, height, dx, inputs)
            _clear(cells, d, envs, trace.keep + at, rows)
            used += rows
            if t == 0 or used + rows > _HELD:  # several steps at a time
                for b in range(cell.block_count):
                    top, bottom, start, end = cell.blocks[b]
                    sums, a, z = d_matrix + (top * width + start), joined + top, gates + start
                    tall, wide = bottom - top, end - start
                    gemm(tall, wide, used, sums, width, a, 1, height, z, width, sums, width)
                used = 0
