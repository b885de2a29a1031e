"""The hover step for the CPU. It mirrors `model`, with vectors held as tuples."""

import math

import numpy as np
from numpy import ndarray

from ...backend import compiled, kernel_part
from . import model as m

Vector = tuple[float, float, float]


@compiled
def step(
    state: ndarray, action: ndarray, noise: ndarray, observation: ndarray, reward: ndarray,
    flags: ndarray, max_control: float, pulses: int, pulse_seconds: float, episode_steps: int,
) -> None:  # fmt: skip
    for substep in range(m.SUBSTEPS):
        _substep(state, action, substep, max_control, pulses, pulse_seconds)
    _sense(state, observation)
    queue, end = m.PULSES + m.PULSE_SIZE * pulses, state.shape[1]
    for i in range(len(state)):
        for slot in range(end - m.SENSES, queue - 1, -m.SENSES):
            for k in range(m.SENSES):
                observation[i, k], state[i, slot + k] = state[i, slot + k], observation[i, k]
        state[i, m.STEPS] += 1
        position, upright = _read(state, i, m.POSITION), state[i, m.UPRIGHT]
        far = min(_dot(position, position) / m.FAR**2, 1.0)
        effort = (action[i, 0] ** 2 + action[i, 1] ** 2 + action[i, 2] ** 2 + action[i, 3] ** 2) / 4
        reward[i] = 1 - m.TILT_COST * (1 - upright) - m.POSITION_COST * far - m.ACTION_COST * effort
        flags[0, i] = fallen = upright < m.LOWEST_UPRIGHT
        flags[1, i] = flags[2, i] = state[i, m.STEPS] >= episode_steps and not fallen


@kernel_part
def _substep(
    state: ndarray, action: ndarray, substep: int, limit: float, pulses: int, pulse_seconds: float
) -> None:
    h, response = m.SUBSTEP_SECONDS, np.empty((1, 6))
    for i in range(len(state)):
        rows = _rotation(state, i)
        velocity, spin = _read(state, i, m.VELOCITY), _read(state, i, m.SPIN)
        motion = (*_in_body(rows, velocity), *spin)
        for row in range(6):
            total = 0.0
            for k in range(6):
                total += m.ACCELERATION[row, k] * motion[k]
            for k in range(4):
                total += m.ACCELERATION[row, 6 + k] * limit * action[i, k]
            response[0, row] = total

        linear = _add(_read(response, 0, 0), m.GRAVITY, (0.0, 0.0, 1.0))
        push = _dot(rows[0], linear), _dot(rows[1], linear), _dot(rows[2], linear) - m.GRAVITY
        velocity = _add(velocity, h, push)
        gyroscopic = _times(m.RELATIVE_INVERSE, _cross(spin, _times(m.RELATIVE_INERTIA, spin)))
        spin = _add(spin, h, _add(_read(response, 0, 3), -1.0, gyroscopic))
        for pulse in range(m.PULSES, m.PULSES + m.PULSE_SIZE * pulses, m.PULSE_SIZE):
            since = (m.SUBSTEPS * state[i, m.STEPS] + substep) * h - state[i, pulse]
            overlap = min(since + h, pulse_seconds) - max(since, 0.0)
            if overlap > 0.0:
                spin = _add(spin, overlap, _read(state, i, pulse + 1))

        _write(state, i, m.POSITION, _add(_read(state, i, m.POSITION), h, velocity))
        _write(state, i, m.VELOCITY, velocity)
        _write(state, i, m.SPIN, spin)
        stretched = h * (1.0 + h * h * _dot(spin, spin) / 12)
        scale = stretched / (1.0 + 0.25 * stretched**2 * _dot(spin, spin))
        for row in range(3):
            once = _cross(rows[row], spin)
            turned = _add(rows[row], scale, _add(once, 0.5 * stretched, _cross(once, spin)))
            _write(state, i, m.ROTATION + 3 * row, turned)


@kernel_part
def _sense(state: ndarray, observation: ndarray) -> None:
    for i in range(len(state)):
        rows = _rotation(state, i)
        velocity = _in_body(rows, _read(state, i, m.VELOCITY))
        position = _in_body(rows, _read(state, i, m.POSITION))
        level = math.sqrt(rows[0][0] ** 2 + rows[1][0] ** 2 + 1e-12)
        observation[i, 3], observation[i, 4] = rows[1][0] / level, rows[0][0] / level
        for k in range(3):
            observation[i, k] = -rows[2][k]
            observation[i, 5 + k] = state[i, m.SPIN + k] * (1 / m.SPIN_UNIT)
            observation[i, 8 + k] = velocity[k] * (1 / m.VELOCITY_UNIT)
            observation[i, 11 + k] = position[k] * (1 / m.POSITION_UNIT)


@kernel_part
def _read(table: ndarray, i: int, at: int) -> Vector:
    x, y, z = table[i, at], table[i, at + 1], table[i, at + 2]
    return np.float64(x), np.float64(y), np.float64(z)


@kernel_part
def _write(table: ndarray, i: int, at: int, vector: Vector) -> None:
    table[i, at], table[i, at + 1], table[i, at + 2] = vector


@kernel_part
def _rotation(state: ndarray, i: int) -> tuple[Vector, Vector, Vector]:
    at = m.ROTATION
    return _read(state, i, at), _read(state, i, at + 3), _read(state, i, at + 6)


@kernel_part
def _in_body(rows: tuple[Vector, Vector, Vector], v: Vector) -> Vector:
    return _add(_add(_add((0.0, 0.0, 0.0), v[0], rows[0]), v[1], rows[1]), v[2], rows[2])


@kernel_part
def _times(matrix: ndarray, v: Vector) -> Vector:
    first, second, third = _read(matrix, 0, 0), _read(matrix, 1, 0), _read(matrix, 2, 0)
    return _dot(first, v), _dot(second, v), _dot(third, v)


@kernel_part
def _add(a: Vector, scale: float, b: Vector) -> Vector:
    return a[0] + scale * b[0], a[1] + scale * b[1], a[2] + scale * b[2]


@kernel_part
def _dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@kernel_part
def _cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]
