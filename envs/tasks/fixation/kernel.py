"""The fixation step for the CPU."""

import math

import numpy as np
from numpy import ndarray

from ...backend import compiled, kernel_part
from . import model as m

# The compiled step reads a blurred edge from a table, which is right to 1e-6.
_EDGE_REACH, _EDGE_CELLS = 3.5 * m.BLUR, 2048
_EDGE = np.array(
    [math.erf(x / m.BLUR) / 2 for x in np.linspace(-_EDGE_REACH, _EDGE_REACH, _EDGE_CELLS + 1)]
)


@compiled
def step(
    state: ndarray, action: ndarray, noise: ndarray, observation: ndarray, reward: ndarray,
    flags: ndarray, max_yaw: float, persistence: float, jolt: float, episode_steps: int,
) -> None:  # fmt: skip
    for i in range(len(state)):
        state[i, m.DRIFT] = persistence * state[i, m.DRIFT] + jolt * noise[i, 0]
        slip = state[i, m.DRIFT] - max_yaw * action[i, 0]
        bearing = state[i, m.BEARING] + m.STEP_SECONDS * slip
        bearing -= math.tau * np.rint(bearing / math.tau)
        for column in range(state.shape[1] - 1, m.BEARING, -1):
            state[i, column] = state[i, column - 1]
        state[i, m.BEARING] = bearing
        state[i, m.STEPS] += 1
        state[i, m.STEPS_AHEAD] += abs(bearing) <= m.AHEAD
        reward[i] = math.cos(bearing)
        flags[0, i], flags[1, i] = False, state[i, m.STEPS] >= episode_steps
        flags[2, i] = flags[1, i] and state[i, m.STEPS_AHEAD] >= m.SHARE_AHEAD * episode_steps

        for eye in range(m.OMMATIDIA):
            observation[i, 0, eye], observation[i, 1, eye] = 1.0, 0.0
        # Only ommatidia near the bar see anything but white.
        half = 0.5 * state[i, m.WIDTH]
        reach = half + _EDGE_REACH
        for age in range(2):
            seen = state[i, age - 2]
            first = int(np.ceil((seen - reach) / m.SPACING + m.MIDDLE))
            for eye in range(first, first + int(2 * reach / m.SPACING) + 1):
                offset = seen - m.SPACING * (eye - m.MIDDLE)
                shade = _edge(offset + half) - _edge(offset - half)
                observation[i, 0, eye % m.OMMATIDIA] -= (1 - age) * shade
                observation[i, 1, eye % m.OMMATIDIA] += (2 * age - 1) * shade


@kernel_part
def _edge(offset: float) -> float:
    place = (offset + _EDGE_REACH) * (_EDGE_CELLS / (2 * _EDGE_REACH))
    cell = min(max(int(place), 0), _EDGE_CELLS - 1)
    return _EDGE[cell] + min(max(place - cell, 0.0), 1.0) * (_EDGE[cell + 1] - _EDGE[cell])
