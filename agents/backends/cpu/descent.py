"""Gradient steps on chains, up to a whole epoch in one call. `gradient_step` is the plain form.

A block goes forwards, through its loss and backwards while it is in the cache. Pieces are dealt out
in order, so with two threads one has the actor and the other the critic, and they share no weight.
"""

import math
from typing import Annotated, Any, NamedTuple

from numpy import float32 as f32

from .chain import ENVS_PER_PIECE, ROWS_PER_PIECE, Chains, backward, cut, forward, is_turned, pack
from .clipped import STATISTICS, SamplesPointer
from .dense import BLOCK_ROWS, copy, copy_active, transpose_floats
from .launch import in_parallel, inlined
from .native import Doubles, Floats, Ints, call, linked
from .simd import LANES, load, store

RECORD = 8  # doubles, which fill a cache line: the statistics, and then the gradient's norm
KL, NORM = STATISTICS.index("kl"), len(STATISTICS)


class Room(NamedTuple):
    """Where one thread's piece passes between a memory and the chain."""

    frames: Ints
    states: Floats  # the first state, and then the chain's inputs
    d_states: Floats


class Memory(NamedTuple):
    """The addresses of the routines in `memory`, which are compiled only if there is one."""

    layers: int
    rooms: Annotated[Any, Room]
    enter: int
    leave: int
    collect: int
    pack: int


class Learner(NamedTuple):
    """A network, and its loss."""

    chain: Chains
    x: Floats  # a row for each frame of the rollout or, after convolutions, of the minibatch
    has_images: int
    dx: Floats  # for the convolutions
    memory: Annotated[Any, Memory]
    length: int  # of the sequences, or 0 with no memory
    tail: Floats
    tail_size: int
    maps: int  # the address of `maps.apply`, or 0
    program: int
    loss: int  # the address of one of `clipped`
    is_policy: int
    # The network's part of the flat arrays, and where in it the chain starts. The tail is last.
    start: int
    chain_start: int
    stop: int
    blocks: Floats  # three for each part
    sums: Floats  # a row for each piece
    sums_down: int
    records: Doubles  # the same


class Descent(NamedTuple):
    learners: Annotated[Any, Learner]
    networks: int
    samples: SamplesPointer
    weights: Floats
    gradient: Floats
    mean: Floats
    square: Floats
    rate: float
    beta1: float
    beta2: float
    eps: float
    decay: float
    max_norm: float
    parts: int
    threads: int


Descents = Annotated[Any, Descent]


@inlined
def _pieces(descents: Descents, index: int, rows: int) -> tuple[int, int]:
    """Their size, which with a memory is in envs, and their number."""
    length = descents[0].learners[index].length
    return cut(rows // length if length else rows, ENVS_PER_PIECE if length else ROWS_PER_PIECE)


@linked
def _piece(
    descents: Descents, index: int, piece: int, part: int, frames: Ints, rows: int, total: float
) -> None:
    """With a memory, `frames` go by time first."""
    learner, span = descents[0].learners[index], _pieces(descents, index, rows)[0]
    chain = learner.chain[0]
    width, inputs, last = chain.width, chain.layers[0].inputs, chain.layers[chain.depth - 1]
    block = learner.blocks + 3 * part * BLOCK_ROWS * width
    flowing, slopes = block + BLOCK_ROWS * width, block + 2 * BLOCK_ROWS * width
    outputs, d_outputs = block + last.column, flowing + last.column
    sums, record = learner.sums + piece * learner.sums_down, learner.records + piece * RECORD
    d_tail, size = sums + chain.size, last.outputs + learner.tail_size
    for i in range(RECORD):
        record[i] = 0
    first, stop = piece * span, min((piece + 1) * span, rows // max(learner.length, 1))
    x, dx, envs, has_front = (
        learner.x,
        learner.dx,
        stop - first,
        learner.has_images + learner.length,
    )
    if learner.length:
        memory = learner.memory[0]
        call(memory.enter, (memory.layers, part, x, frames + first, envs))
        frames, states, dx = memory.rooms[part]
        x, first, stop = states + envs * inputs, 0, envs * learner.length
    for low in range(first, stop, BLOCK_ROWS):
        count = min(BLOCK_ROWS, stop - low)
        for n in range(count):
            copy(
                x + (low + n if has_front else frames[low + n]) * inputs, block + n * width, inputs
            )
        forward(learner.chain, block, count)
        for n in range(count if learner.tail_size else 0):
            copy(learner.tail, outputs + (n * width + last.outputs), learner.tail_size)
        if learner.maps:
            call(learner.maps, (learner.program, count, outputs, slopes, width, size))
        minibatch = descents[0].samples, frames + low, count, total if learner.is_policy else rows
        call(learner.loss, (*minibatch, outputs, d_outputs, width, size, record))
        for n in range(count if learner.maps else 0):
            for j in range(0, size, LANES):
                at = n * width + j
                store(d_outputs, at, LANES, load(d_outputs, at, LANES) * load(slopes, at, LANES))
        for j in range(learner.tail_size):
            found = d_tail[j] if low > first else f32(0)
            for n in range(count):
                found += d_outputs[n * width + last.outputs + j]
            d_tail[j] = found
        backward(learner.chain, block, flowing, count, sums, low - first, has_front)
        for n in range(count if has_front else 0):
            copy(flowing + n * width, dx + (low + n) * inputs, inputs)
    if learner.length:
        call(learner.memory[0].leave, (learner.memory[0].layers, part, piece, envs))


@inlined
def _some_pieces(
    part: int, parts: int, descents: Descents, frames: Ints, rows: int, total: float
) -> None:
    jobs, job = 0, 0
    for index in range(descents[0].networks):
        jobs += _pieces(descents, index, rows)[1]
    for index in range(descents[0].networks):
        for piece in range(_pieces(descents, index, rows)[1]):
            if job * parts // jobs == part:
                _piece(descents, index, piece, part, frames, rows, total)
            job += 1


@linked
def find_gradients(descents: Descents, frames: Ints, rows: int, record: Doubles) -> None:
    """Those of one minibatch, piece by piece. Its statistics are added to `record`."""
    descent, total = descents[0], 0.0
    if descent.learners[0].is_policy:
        weight = descent.samples[0].weight
        for n in range(rows):
            total += weight[frames[n]]
    given = descents, frames, rows, max(total, 1.0)
    in_parallel(_some_pieces, descent.parts, descent.threads, given)
    for index in range(descent.networks):
        for at in range(0, _pieces(descents, index, rows)[1] * RECORD, RECORD):
            for i in range(NORM):
                record[i] += descent.learners[index].records[at + i]


@inlined
def _sum_pieces(part: int, parts: int, descents: Descents, rows: int) -> None:
    """Write each network's gradient, and keep its squared norm."""
    descent = descents[0]
    for index in range(part, descent.networks, parts):
        learner, pieces = descent.learners[index], _pieces(descents, index, rows)[1]
        if learner.length:
            memory = learner.memory[0]
            call(memory.collect, (memory.layers, pieces, descent.gradient + learner.start))
        chain, gradient = learner.chain[0], descent.gradient + learner.chain_start
        size, sums = learner.stop - learner.chain_start, learner.sums
        for at in range(0, size, LANES):
            total = load(sums, at, LANES)
            for piece in range(1, pieces):
                total = total + load(sums, piece * learner.sums_down + at, LANES)
            store(sums, at, LANES, total)
            store(gradient, at, size - at, total)
        for depth in range(chain.depth):
            inputs, outputs, _, at, _, _ = layer = chain.layers[depth]
            if is_turned(layer):
                transpose_floats(inputs, outputs, sums + at, outputs, gradient + at, inputs)
        copy_active(gradient, chain.active, gradient, chain.size)
        squares, gradient = f32(0), descent.gradient + learner.start
        for i in range(learner.stop - learner.start):
            squares += gradient[i] * gradient[i]
        learner.records[NORM] = squares


@inlined
def _adam(part: int, parts: int, descents: Descents, step: float, scale: float) -> None:
    """Step number `step` of AdamW (Loshchilov and Hutter 2019), counted from 1."""
    d = descents[0]
    size, gain = f32(d.rate / (1 - d.beta1**step)), f32(1 / math.sqrt(1 - d.beta2**step))
    kept, floor, factor = f32(1 - d.rate * d.decay), f32(d.eps), f32(scale)
    new1, old2, new2 = f32(1 - d.beta1), f32(d.beta2), f32(1 - d.beta2)
    for index in range(part, d.networks, parts):
        learner = d.learners[index]
        for i in range(learner.start, learner.stop):
            gradient = d.gradient[i] * factor if scale else f32(0)
            mean = d.mean[i] + new1 * (gradient - d.mean[i])
            square = old2 * d.square[i] + new2 * gradient * gradient
            d.weights[i] = kept * d.weights[i] - size * mean / (math.sqrt(square) * gain + floor)
            d.gradient[i], d.mean[i], d.square[i] = gradient, mean, square
        pack(learner.chain, d.weights + learner.chain_start)
        if learner.length:
            call(learner.memory[0].pack, (learner.memory[0].layers, d.weights + learner.start))


@linked
def take_step(descents: Descents, rows: int, step: float, record: Doubles) -> None:
    """Clip the gradient, or clear it if it is not finite. Its old norm joins `record`."""
    descent, squares = descents[0], 0.0
    parts = min(descent.parts, descent.networks)
    in_parallel(_sum_pieces, parts, descent.threads, (descents, rows))
    for index in range(descent.networks):
        squares += descent.learners[index].records[NORM]
    record[NORM] = norm = math.sqrt(squares)
    scale = min(descent.max_norm / (norm + 1e-6), 1.0) if norm < math.inf else 0.0
    in_parallel(_adam, parts, descent.threads, (descents, step, scale))


@linked
def run_epoch(
    descents: Descents, order: Ints, ends: Ints, count: int, earlier: int, step: float,
    max_kl: float, records: Doubles,
) -> int:  # fmt: skip
    """The number of steps taken. The update has had `earlier` ones, and Adam `step` in all."""
    start = 0
    for taken in range(count):
        rows, record = ends[taken] - start, records + taken * RECORD
        find_gradients(descents, order + start, rows, record)
        if earlier + taken and record[KL] > max_kl:
            return taken
        take_step(descents, rows, step + taken + 1, record)
        start = ends[taken]
    return count
