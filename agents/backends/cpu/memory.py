"""A memory inside a compiled epoch: one thread takes a few envs through all of its layers."""

from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from numpy import float32 as f32
from tensordict import TensorDictBase

from ...networks import adapter
from . import cell_loops
from .cell_loops import Cell, Cells, Sequences, Traces, sum_size
from .chain import ENVS_PER_PIECE, MOST_PIECES, aligned, cut, parted, whole_vectors, zeros
from .dense import add, copy, copy_active, transpose_floats
from .descent import Memory, Room
from .flat import as_array, memory_layers
from .layout import Layout
from .native import Bools, Floats, Ints, Structs, address, call, routine
from .simd import LANES, splat, store


class _Place(NamedTuple):
    """A parameter, and where its transpose lies in its layer's matrix."""

    depth: int
    offset: int
    rows: int
    columns: int
    corner: int
    is_bias: int  # two of which may share a place


class _Layers(NamedTuple):
    cells: Cells
    depth: int
    traces: Traces  # [part, depth]
    rooms: Annotated[Any, Room]
    forward: int
    gradients: int
    places: Annotated[Any, _Place]
    place_count: int
    size: int  # of the parameters
    active: Bools
    masked: Floats
    keep: Floats  # of the rollout
    first: Floats  # its states, [env, depth, part, unit]


Layers = Annotated[Any, _Layers]


class FlatMemory:
    """`read` a rollout. Units' own parameters, if any, need `set_own` and `write_own` each step."""

    def __init__(self, layout: Layout) -> None:
        self.parameters, self._masks = map(list, zip(*layout.memory, strict=True))
        self._cells = memory_layers(layout.cell, [p.detach() for p in self.parameters])
        self.size, self._sizes = sum(p.numel() for p in self.parameters), (0, 0, 0)
        self._active, places, self._own, offset = np.ones(self.size, np.bool_), [], [], 0
        self._mask_views, weights = parted(self._active, self.parameters), iter(self.parameters)
        for depth, cell in enumerate(self._cells):
            self._own.append([])
            for role, weight in zip(cell.roles, weights, strict=False):
                if role in cell.places:
                    rows, columns = cell.places[role]
                    top = rows if isinstance(rows, int) else rows.start or 0
                    corner = top * cell.loops.matrix.shape[1] + columns.start
                    shape = len(weight), weight.numel() // len(weight)
                    places.append(_Place(depth, offset, *shape, corner, weight.ndim == 1)._asdict())
                else:
                    self._own[-1].append(slice(offset, offset + weight.numel()))
                offset += weight.numel()
        self.has_own, loops = any(self._own), [cell.loops for cell in self._cells]
        turned = (zeros(each.fields["width"], each.fields["height"]) for each in loops)
        cells = (each.fields | {"transposed": t} for each, t in zip(loops, turned, strict=True))
        self._sums = [aligned(MOST_PIECES, whole_vectors(each.size)) for each in loops]
        self._layers = Structs(_Layers, {"cells": Structs(Cell, *cells), "depth": len(loops)})
        self._layers.set(forward=cell_loops.forward.address, gradients=cell_loops.gradients.address)
        self._layers.set(places=Structs(_Place, *places), place_count=len(places), size=self.size)
        self._layers.set(active=self._active, masked=aligned(self.size))
        routines = {"enter": _enter, "leave": _leave, "collect": _collect, "pack": _pack}
        self.struct = Structs(Memory, {name: each.address for name, each in routines.items()})
        self.struct.set(layers=self._layers.address)

    def read(self, model: Any, rollout: TensorDictBase, weights: np.ndarray) -> None:
        for view, mask in zip(self._mask_views, self._masks, strict=True):
            if mask is not None:
                view.copy_(mask)
        first = torch.stack([rollout[key][:, 0] for key in adapter.state_keys(model)], 2)
        fields = self._cells[0].loops.fields
        if first.shape[1:] != (wanted := (len(self._cells), fields["parts"], fields["units"])):
            raise ValueError(f"the batch's states are {tuple(first.shape[1:])}, and not {wanted}")
        keep = as_array(~rollout["is_init"], f32).reshape(rollout.shape)
        self._layers.set(keep=keep, first=as_array(first, f32))
        _pack(self._layers.address, address(weights))

    def make_room(self, parts: int, length: int, envs: list[int]) -> None:
        """For minibatches of any of those numbers of envs."""
        span = max(cut.py_func(count, ENVS_PER_PIECE)[0] for count in envs)
        if self._sizes[0] >= parts and self._sizes[1:] == (length, span):
            return
        self._sizes, traces, rooms = (parts, length, span), [], []
        for _ in range(parts):
            dx = None
            for cell, sums in zip(self._cells, self._sums, strict=True):
                sizes = cell.loops.fields
                rows, state = length * span, sizes["parts"] * span * cell.units
                trace = {"steps": length, "saved_steps": length, "d_parts": 1, "d_matrix": sums}
                trace |= {"x": aligned(rows, sizes["inputs"]), "keep": aligned(rows)}
                trace |= {"states": aligned(length + 1, state), "d_state": aligned(state + LANES)}
                trace |= {"saved": aligned(rows, sizes["saved"]), "scratch": cell.loops.scratch(1)}
                trace |= {} if dx is None else {"dx": dx, "has_dx": 1}
                traces.append(trace | {"d_states": (dx := aligned(rows, cell.units))})
            frames = np.empty(length * span, np.int64)
            rooms.append({"frames": frames, "states": traces[-1]["states"], "d_states": dx})
        self._layers.set(traces=Structs(Sequences, *traces), rooms=(made := Structs(Room, *rooms)))
        self.struct.set(rooms=made)

    def set_own(self, weights: np.ndarray) -> None:
        for cell, places in zip(self._cells, self._own, strict=True):
            own = [torch.from_numpy(np.where(self._active[at], weights[at], 0)) for at in places]
            cell.loops.constants[:] = cell.constants(own)

    def write_own(self, envs: int, gradient: np.ndarray) -> None:
        pieces = cut.py_func(envs, ENVS_PER_PIECE)[1]
        for cell, places, sums in zip(self._cells, self._own, self._sums, strict=True):
            d_constants = sums[:pieces, cell.loops.matrix.size : cell.loops.size].sum(0)
            found = cell.own_gradients(torch.from_numpy(d_constants).view(-1, cell.units))
            for at, each in zip(places, found, strict=True):
                gradient[at] = each.numpy()


@routine
def _enter(given: Layers, part: int, x: Floats, starts: Ints, envs: int) -> None:
    """Run the sequences that start at those frames of the rollout's `x`."""
    layers = given[0]
    frames, traces = layers.rooms[part].frames, layers.traces + part * layers.depth
    for depth in range(layers.depth):
        cell, trace = layers.cells[depth], traces[depth]
        inputs, units, steps = cell.inputs, cell.units, trace.steps
        for n in range(envs):
            first = layers.first + (starts[n] // steps * layers.depth + depth) * cell.parts * units
            for s in range(cell.parts):
                copy(first + s * units, trace.states + (s * (steps + 1) * envs + n) * units, units)
            for t in range(steps):
                row, frame = t * envs + n, starts[n] + t
                frames[row], trace.keep[row] = frame, layers.keep[frame]
                copy(x + (row if depth else frame) * inputs, trace.x + row * inputs, inputs)
        call(layers.forward, (layers.cells + depth, traces + depth, envs, 0, envs, 0, 0))
        x = trace.states + envs * units


@routine
def _leave(given: Layers, part: int, piece: int, envs: int) -> None:
    layers = given[0]
    for depth in range(layers.depth - 1, -1, -1):
        cells, traces = layers.cells + depth, layers.traces + (part * layers.depth + depth)
        for at in range(0, cells[0].parts * envs * cells[0].units, LANES):
            store(traces[0].d_state, at, LANES, splat(f32(0)))
        call(layers.gradients, (cells, traces, envs, 0, envs, piece, 0))


@routine
def _collect(given: Layers, pieces: int, gradient: Floats) -> None:
    layers = given[0]
    for depth in range(layers.depth):
        sums, size = layers.traces[depth].d_matrix, sum_size(layers.cells + depth)
        for piece in range(1, pieces):
            add(sums + piece * size, sums, size)
    for index in range(layers.place_count):
        depth, offset, rows, columns, corner, _ = layers.places[index]
        sums, width = layers.traces[depth].d_matrix + corner, layers.cells[depth].width
        transpose_floats(columns, rows, sums, width, gradient + offset, columns)
    copy_active(gradient, layers.active, gradient, layers.size)


@routine
def _pack(given: Layers, weights: Floats) -> None:
    layers = given[0]
    copy_active(weights, layers.active, layers.masked, layers.size)
    for depth in range(layers.depth):
        cell = layers.cells[depth]
        for at in range(0, cell.width, LANES):
            store(cell.matrix, cell.fed * cell.width + at, LANES, splat(f32(0)))
    for index in range(layers.place_count):
        depth, offset, rows, columns, corner, is_bias = layers.places[index]
        source, cell = layers.masked + offset, layers.cells[depth]
        if is_bias:
            add(source, cell.matrix + corner, rows)
        else:
            transpose_floats(rows, columns, source, columns, cell.matrix + corner, cell.width)
    for depth in range(layers.depth):
        cell = layers.cells[depth]
        rows = cell.fed + 1 + cell.inputs
        transpose_floats(rows, cell.width, cell.matrix, cell.width, cell.transposed, cell.height)
