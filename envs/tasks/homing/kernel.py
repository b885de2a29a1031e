"""The homing step for the CPU."""

import math

from numpy import ndarray

from ...backend import compiled
from . import model as m


@compiled
def step(
    state: ndarray, action: ndarray, noise: ndarray, observation: ndarray, reward: ndarray,
    flags: ndarray, inbound_steps: float, max_turn: float, home_radius: float, sensor_noise: float,
) -> None:  # fmt: skip
    for i in range(len(state)):
        fly = state[i]
        outbound = fly[m.STEPS] < fly[m.OUTBOUND]
        if outbound:
            fly[m.TURN] = m.TURN_MEMORY * fly[m.TURN] + m.TURN_SPREAD * noise[i, 0]
            along = (m.KNOT_COUNT - 1) * fly[m.STEPS] / fly[m.OUTBOUND]
            thrust = 0.0
            for knot in range(m.KNOT_COUNT):
                thrust += max(1.0 - abs(along - knot), 0.0) * fly[m.KNOTS + knot]
        else:
            fly[m.TURN], thrust = max_turn * action[i, 0], m.INBOUND_THRUST
        fly[m.HEADING] += fly[m.TURN]
        sin, cos = math.sin(fly[m.HEADING]), math.cos(fly[m.HEADING])
        fly[m.VELOCITY_X] = m.RETAINED * (fly[m.VELOCITY_X] + thrust * sin)
        fly[m.VELOCITY_Y] = m.RETAINED * (fly[m.VELOCITY_Y] + thrust * cos)
        distance_before = math.sqrt(fly[m.X] ** 2 + fly[m.Y] ** 2)
        fly[m.X] += fly[m.VELOCITY_X]
        fly[m.Y] += fly[m.VELOCITY_Y]
        fly[m.STEPS] += 1

        distance = math.sqrt(fly[m.X] ** 2 + fly[m.Y] ** 2)
        home = not outbound and distance <= home_radius
        reward[i] = 0.0 if outbound else distance_before - distance + m.HOME_REWARD * home
        flags[0, i] = flags[2, i] = home
        flags[1, i] = fly[m.STEPS] >= fly[m.OUTBOUND] + inbound_steps and not home

        forward = fly[m.VELOCITY_X] * sin + fly[m.VELOCITY_Y] * cos
        rightward = fly[m.VELOCITY_X] * cos - fly[m.VELOCITY_Y] * sin
        observation[i, 0], observation[i, 1] = sin, cos
        observation[i, 2] = math.sqrt(0.5) * (forward + rightward)
        observation[i, 3] = math.sqrt(0.5) * (forward - rightward)
        observation[i, 4] = fly[m.STEPS] >= fly[m.OUTBOUND]
        for sense in range(noise.shape[1] - 1):
            observation[i, sense] += sensor_noise * noise[i, 1 + sense]
