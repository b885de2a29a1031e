"""The flight model of Stone et al. (2017), in its own units. Heading runs clockwise from +y."""

import math

import torch
from torch import Tensor

# Columns of the state. The outbound thrust is linear between four knots, which come last.
X, Y, VELOCITY_X, VELOCITY_Y, HEADING, TURN, STEPS, OUTBOUND, KNOTS = range(9)
KNOT_COUNT = 4

RETAINED = 0.85  # of the velocity, each step
TURN_MEMORY, TURN_SPREAD = 0.4, 0.1
MAX_OUTBOUND_THRUST, INBOUND_THRUST = 0.15, 0.1
HOME_REWARD = 10.0
SENSES = 4


def move(state: Tensor, outbound: Tensor, turn: Tensor, noise: Tensor) -> Tensor:
    after = state.clone()
    wander = TURN_MEMORY * state[:, TURN] + TURN_SPREAD * noise
    after[:, TURN] = torch.where(outbound, wander, turn)
    after[:, HEADING] += after[:, TURN]
    along = (KNOT_COUNT - 1) * state[:, STEPS, None] / state[:, OUTBOUND, None]
    weights = (1.0 - (along - torch.arange(KNOT_COUNT, device=state.device)).abs()).relu()
    thrust = torch.where(outbound, (weights * state[:, KNOTS:]).sum(1), INBOUND_THRUST)
    after[:, VELOCITY_X] = RETAINED * (state[:, VELOCITY_X] + thrust * after[:, HEADING].sin())
    after[:, VELOCITY_Y] = RETAINED * (state[:, VELOCITY_Y] + thrust * after[:, HEADING].cos())
    after[:, X] += after[:, VELOCITY_X]
    after[:, Y] += after[:, VELOCITY_Y]
    after[:, STEPS] += 1.0
    return after


def sense(state: Tensor) -> Tensor:
    heading = state[:, HEADING]
    flows = (
        state[:, VELOCITY_X] * side.sin() + state[:, VELOCITY_Y] * side.cos()
        for side in (heading + math.pi / 4, heading - math.pi / 4)
    )
    return torch.stack([heading.sin(), heading.cos(), *flows], 1)
