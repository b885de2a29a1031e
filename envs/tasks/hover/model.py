"""A fruit fly's flight, averaged over a wingbeat and linearised at hover. SI units.

Body axes are fixed to the stroke plane: x forward, y left, z up. The four controls are angles:
the amplitude of both wings, left minus right amplitude, the forward shift of the mean stroke, and
opposite offsets of wing pitch.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

WINGBEAT_SECONDS = 1 / 218
SUBSTEPS = 2  # the fastest mode decays at 347/s, so one step a beat would be too coarse
SUBSTEP_SECONDS = WINGBEAT_SECONDS / SUBSTEPS
GRAVITY = 9.81
MASS = 0.983e-6
INERTIA = 1e-13 * np.array([[3.06, 0.0, -1.91], [0.0, 5.06, 0.0], [-1.91, 0.0, 3.06]])

# Force and torque beyond weight support, from body velocity, angular velocity and the controls.
# fmt: off
WRENCH = 1e-9 * np.array([
    # vx      vy       vz       p        q         r        u1       u2     u3      u4
    [-7381.0, 0.0,     0.0,     0.0,     -2.214,   0.0,     0.0,     0.0,   0.0,    0.0],
    [0.0,     -3258.0, 0.0,     0.977,   0.0,      0.0,     0.0,     0.0,   0.0,    0.0],
    [0.0,     0.0,     -6844.0, 0.0,     0.0,      0.0,     19470.0, 0.0,   0.0,    0.0],
    [0.0,     0.977,   0.0,     -0.0281, 0.0,      0.0,     0.0,     36.48, 0.0,    0.0],
    [-2.214,  0.0,     0.0,     0.0,     -0.00584, 0.0,     0.0,     0.0,   -16.09, 0.0],
    [0.0,     0.0,     0.0,     0.0,     0.0,      -0.0498, 0.0,     0.0,   0.0,    36.68],
])
# fmt: on
ACCELERATION = np.vstack([WRENCH[:3] / MASS, np.linalg.solve(INERTIA, WRENCH[3:])])
# Only ratios of inertia enter the gyroscopic term, and these suit float32.
RELATIVE_INERTIA = INERTIA / INERTIA[1, 1]
RELATIVE_INVERSE = np.linalg.inv(RELATIVE_INERTIA)

# Columns of the state. Position and velocity are in the world's frame, and the rotation takes the
# body's frame to it. Then come a start time and an angular acceleration for each pulse, and the
# observations that are still on their way, oldest first.
POSITION, VELOCITY, SPIN, ROTATION, UPRIGHT, STEPS, PULSES = 0, 3, 6, 9, 17, 18, 19
PULSE_SIZE = 4

SENSES = 14
SPIN_UNIT, VELOCITY_UNIT, POSITION_UNIT = 10.0, 0.1, 0.01  # of the observation

LOWEST_UPRIGHT = 0.5  # the cosine of 60°
TILT_COST, POSITION_COST, ACTION_COST = 0.8, 0.4, 0.1
FAR = 0.05  # m, where the cost of position stops growing


def fly_one_beat(state: Tensor, control: Tensor, pulses: int, pulse_seconds: float) -> Tensor:
    """Semi-implicit Euler substeps: velocities first, then position and rotation."""
    acceleration, inertia, inverse = _matrices(state.device, state.dtype)
    position, velocity, spin, rotation = _body(state)
    schedule = state[:, PULSES : PULSES + PULSE_SIZE * pulses].unflatten(1, (pulses, PULSE_SIZE))
    for substep in range(SUBSTEPS):
        since = (SUBSTEPS * state[:, STEPS, None] + substep) * SUBSTEP_SECONDS - schedule[..., 0]
        overlap = (since + SUBSTEP_SECONDS).clamp(0, pulse_seconds) - since.clamp(0, pulse_seconds)
        inputs = torch.cat([_in_body(rotation, velocity), spin, control], 1)
        linear, angular = (inputs @ acceleration.T).chunk(2, 1)

        push = (rotation * linear.unsqueeze(1)).sum(2) + GRAVITY * rotation[..., 2]
        push[:, 2] -= GRAVITY
        velocity = velocity + SUBSTEP_SECONDS * push
        gyroscopic = torch.linalg.cross(spin, spin @ inertia) @ inverse
        kick = (overlap.unsqueeze(2) * schedule[..., 1:]).sum(1)
        spin = spin + SUBSTEP_SECONDS * (angular - gyroscopic) + kick
        position = position + SUBSTEP_SECONDS * velocity
        rotation = _turned(rotation, SUBSTEP_SECONDS * spin)
    steps = state[:, STEPS, None] + 1.0
    return torch.cat([position, velocity, spin, rotation.flatten(1), steps, state[:, PULSES:]], 1)


def sense(state: Tensor) -> Tensor:
    position, velocity, spin, rotation = _body(state)
    heading = torch.stack([rotation[:, 1, 0], rotation[:, 0, 0]], 1)
    senses = [
        -rotation[:, 2],
        heading / (heading.square().sum(1, keepdim=True) + 1e-12).sqrt(),
        spin / SPIN_UNIT,
        _in_body(rotation, velocity) / VELOCITY_UNIT,
        _in_body(rotation, position) / POSITION_UNIT,
    ]
    return torch.cat(senses, 1)


def reward(state: Tensor, action: Tensor) -> Tensor:
    """Positive while the fly is up, so that falling early never pays."""
    far = (state[:, POSITION:VELOCITY] / FAR).square().sum(1).clamp(max=1.0)
    tilt = 1.0 - state[:, UPRIGHT]
    return 1.0 - TILT_COST * tilt - POSITION_COST * far - ACTION_COST * action.square().mean(1)


def _body(state: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    position, velocity, spin, rotation = state[:, :STEPS].split([3, 3, 3, 9], 1)
    return position, velocity, spin, rotation.unflatten(1, (3, 3))


def _in_body(rotation: Tensor, vector: Tensor) -> Tensor:
    return (rotation * vector.unsqueeze(2)).sum(1)


def _turned(rotation: Tensor, angle: Tensor) -> Tensor:
    """The Cayley form of a small turn, which keeps a rotation exactly orthogonal."""
    # That form turns by 2 atan(θ/2), so θ is stretched to make up for it.
    angle = (angle * (1.0 + angle.square().sum(1, keepdim=True) / 12)).unsqueeze(1)
    once = torch.linalg.cross(rotation, angle)
    twice = torch.linalg.cross(once, angle)
    return rotation + (once + 0.5 * twice) / (1.0 + 0.25 * angle.square().sum(2, keepdim=True))


@lru_cache(maxsize=8)
def _matrices(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    with torch.inference_mode(False):
        matrices = ACCELERATION, RELATIVE_INERTIA, RELATIVE_INVERSE
        return [torch.tensor(matrix, dtype=dtype, device=device) for matrix in matrices]
