"""Path integration: fly out along a forced random route, then find the way back.

The flight model is that of Stone et al. (2017), in its arbitrary units. Heading runs clockwise
from +y.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from ...drawing import draw_paths, mark_goal
from ...task import Controller, Flight, Start, Step, Task, compiled, normal
from .reference import StoneCircuit

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Columns of the state. The outbound thrust is linear between four knots, which come last.
X, Y, VELOCITY_X, VELOCITY_Y, HEADING, TURN, STEPS, OUTBOUND, KNOTS = range(9)
_KNOT_COUNT = 4

_RETAINED = 0.85  # of the velocity, each step
_TURN_MEMORY, _TURN_SPREAD = 0.4, 0.1
_MAX_OUTBOUND_THRUST, _INBOUND_THRUST = 0.15, 0.1
_HOME_REWARD = 10.0
_SENSES = 4


@dataclass(frozen=True, kw_only=True)
class Homing(Task):
    """Return to an unmarked start. The one action is the turn, and is ignored on the way out.

    The fly senses the sine and cosine of its heading, the optic flow along the two directions 45°
    to its right and left, and a flag that says "go home".
    """

    outbound_steps: int = 50
    min_outbound_fraction: float = 1.0  # training trips last between this and all of those steps
    inbound_steps: int = 150
    max_turn: float = 0.5  # rad a step
    home_radius: float = 3.0
    sensor_noise: float = 0.0  # standard deviation

    action_size: ClassVar[int] = 1
    has_forced_steps: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("outbound_steps", 1, 1e6)
        self.require("min_outbound_fraction", 0.0, 1.0)
        self.require("inbound_steps", 1, 1e6)
        self.require("max_turn", 0.001, math.pi)
        self.require("home_radius", 0.0)
        self.require("sensor_noise", 0.0)

    @property
    def observation_shape(self) -> tuple[int, ...]:
        return (_SENSES + 1,)

    @property
    def noise_size(self) -> int:
        return 1 + _SENSES if self.sensor_noise else 1

    @property
    def step_seconds(self) -> float:
        return 0.04  # the model has no unit of time, so this only sets the speed of playback

    def starts(self, uniform: Callable[..., Tensor], count: int) -> Start:
        heading, length = uniform(2, count)
        shortest = max(1, round(self.min_outbound_fraction * self.outbound_steps))
        state = heading.new_zeros(count, KNOTS + _KNOT_COUNT)
        state[:, HEADING] = math.tau * heading
        state[:, OUTBOUND] = shortest + (length * (self.outbound_steps + 1 - shortest)).floor()
        state[:, KNOTS:] = _MAX_OUTBOUND_THRUST * uniform(count, _KNOT_COUNT)
        return Start(state, self._observe(state, normal(uniform(count, self.noise_size))))

    def step(self, state: Tensor, action: Tensor, noise: Tensor) -> Step:
        outbound, after = self.forced(state), state.clone()
        wander = _TURN_MEMORY * state[:, TURN] + _TURN_SPREAD * noise[:, 0]
        after[:, TURN] = torch.where(outbound, wander, self.max_turn * action[:, 0])
        after[:, HEADING] += after[:, TURN]
        along = (_KNOT_COUNT - 1) * state[:, STEPS, None] / state[:, OUTBOUND, None]
        weights = (1.0 - (along - torch.arange(_KNOT_COUNT, device=state.device)).abs()).relu()
        thrust = torch.where(outbound, (weights * state[:, KNOTS:]).sum(1), _INBOUND_THRUST)
        after[:, VELOCITY_X] = _RETAINED * (state[:, VELOCITY_X] + thrust * after[:, HEADING].sin())
        after[:, VELOCITY_Y] = _RETAINED * (state[:, VELOCITY_Y] + thrust * after[:, HEADING].cos())
        after[:, X] += after[:, VELOCITY_X]
        after[:, Y] += after[:, VELOCITY_Y]
        after[:, STEPS] += 1.0

        distance = torch.hypot(after[:, X], after[:, Y])
        home = ~outbound & (distance <= self.home_radius)
        progress = torch.hypot(state[:, X], state[:, Y]) - distance
        reward = torch.where(outbound, 0.0, progress + _HOME_REWARD * home)
        timed_out = (after[:, STEPS] >= state[:, OUTBOUND] + self.inbound_steps) & ~home
        return Step(after, self._observe(after, noise), reward, home, timed_out, home.clone())

    def step_compiled(self, state: Tensor, action: Tensor, noise: Tensor) -> Step:
        settings = self.inbound_steps, self.max_turn, self.home_radius, self.sensor_noise
        return self.run_kernel(_step, state, action, noise, *map(float, settings))

    def forced(self, state: Tensor) -> Tensor:
        return state[:, STEPS] < state[:, OUTBOUND]

    def for_evaluation(self) -> Self:
        return replace(self, min_outbound_fraction=1.0)

    def reference_controller(self) -> Controller:
        return StoneCircuit(self.max_turn)

    def draw(self, axes: "Axes", flights: list[Flight]) -> None:
        inbound = []
        for states, success in flights:
            turning_point = min(int(states[0, OUTBOUND] - states[0, STEPS]), len(states) - 1)
            turning_point = max(turning_point, 0)
            axes.plot(*states[: turning_point + 1, [X, Y]].T, color="0.75", linewidth=1, zorder=1)
            inbound.append(Flight(states[turning_point:], success))
        axes.plot([], [], color="0.75", label="forced way out")
        draw_paths(axes, inbound, lambda states: states[:, [X, Y]], "came home", "lost")
        mark_goal(axes, self.home_radius, "home")
        farthest = max(np.abs(flight.states[:, [X, Y]]).max() for flight in flights)
        reach = max(0.7 * self.outbound_steps, 1.05 * farthest)
        axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal", xlabel="x", ylabel="y")

    def _observe(self, state: Tensor, noise: Tensor) -> Tensor:
        heading = state[:, HEADING]
        flows = (
            state[:, VELOCITY_X] * side.sin() + state[:, VELOCITY_Y] * side.cos()
            for side in (heading + math.pi / 4, heading - math.pi / 4)
        )
        senses = torch.stack([heading.sin(), heading.cos(), *flows], 1)
        if self.sensor_noise:
            senses += self.sensor_noise * noise[:, 1:]
        return torch.cat([senses, (~self.forced(state)).float().unsqueeze(1)], 1)


@compiled
def _step(
    state: np.ndarray,
    action: np.ndarray,
    noise: np.ndarray,
    observation: np.ndarray,
    reward: np.ndarray,
    flags: np.ndarray,
    inbound_steps: float,
    max_turn: float,
    home_radius: float,
    sensor_noise: float,
) -> None:
    for i in range(len(state)):
        fly = state[i]
        outbound = fly[STEPS] < fly[OUTBOUND]
        if outbound:
            fly[TURN] = _TURN_MEMORY * fly[TURN] + _TURN_SPREAD * noise[i, 0]
            along = (_KNOT_COUNT - 1) * fly[STEPS] / fly[OUTBOUND]
            thrust = 0.0
            for knot in range(_KNOT_COUNT):
                thrust += max(1.0 - abs(along - knot), 0.0) * fly[KNOTS + knot]
        else:
            fly[TURN], thrust = max_turn * action[i, 0], _INBOUND_THRUST
        fly[HEADING] += fly[TURN]
        sin, cos = math.sin(fly[HEADING]), math.cos(fly[HEADING])
        fly[VELOCITY_X] = _RETAINED * (fly[VELOCITY_X] + thrust * sin)
        fly[VELOCITY_Y] = _RETAINED * (fly[VELOCITY_Y] + thrust * cos)
        distance_before = math.sqrt(fly[X] ** 2 + fly[Y] ** 2)
        fly[X] += fly[VELOCITY_X]
        fly[Y] += fly[VELOCITY_Y]
        fly[STEPS] += 1

        distance = math.sqrt(fly[X] ** 2 + fly[Y] ** 2)
        home = not outbound and distance <= home_radius
        reward[i] = 0.0 if outbound else distance_before - distance + _HOME_REWARD * home
        flags[0, i] = flags[2, i] = home
        flags[1, i] = fly[STEPS] >= fly[OUTBOUND] + inbound_steps and not home

        forward = fly[VELOCITY_X] * sin + fly[VELOCITY_Y] * cos
        rightward = fly[VELOCITY_X] * cos - fly[VELOCITY_Y] * sin
        observation[i, 0], observation[i, 1] = sin, cos
        observation[i, 2] = math.sqrt(0.5) * (forward + rightward)
        observation[i, 3] = math.sqrt(0.5) * (forward - rightward)
        observation[i, 4] = fly[STEPS] >= fly[OUTBOUND]
        for sense in range(noise.shape[1] - 1):
            observation[i, sense] += sensor_noise * noise[i, 1 + sense]
