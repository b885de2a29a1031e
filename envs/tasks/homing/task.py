"""Path integration: fly out along a forced random route, then find the way back."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from ...drawing import draw_paths, mark_goal
from ...maths import normal
from ...task import Axes, Controller, Flight, Start, Step, Task, Uniform
from . import kernel
from . import model as m
from .reference import StoneCircuit


@dataclass(frozen=True, kw_only=True)
class Homing(Task):
    """Return to an unmarked start. The one action is the turn, and is ignored on the way out.

    The fly senses the sine and cosine of its heading, the optic flow along the two directions 45°
    to its right and left, and a flag that says "go home".
    """

    outbound_steps: Annotated[int, Field(ge=1, le=1_000_000)] = 50
    min_outbound_fraction: Annotated[float, Field(ge=0, le=1)] = 1.0  # of those, in training
    inbound_steps: Annotated[int, Field(ge=1, le=1_000_000)] = 150
    max_turn: Annotated[float, Field(ge=0.001, le=math.pi)] = 0.5  # rad a step
    home_radius: Annotated[float, Field(ge=0)] = 3.0
    sensor_noise: Annotated[float, Field(ge=0)] = 0.0  # standard deviation

    action_size = 1
    has_forced_steps = True
    observation_shape = (m.SENSES + 1,)
    step_seconds = 0.04  # the model has no unit of time, so this only sets the speed of playback

    @property
    def noise_size(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return 1 + m.SENSES if self.sensor_noise else 1

    def starts(self, uniform: Uniform, count: int) -> Start:
        heading, length = uniform(2, count)
        shortest = max(1, round(self.min_outbound_fraction * self.outbound_steps))
        state = heading.new_zeros(count, m.KNOTS + m.KNOT_COUNT)
        state[:, m.HEADING] = math.tau * heading
        state[:, m.OUTBOUND] = shortest + (length * (self.outbound_steps + 1 - shortest)).floor()
        state[:, m.KNOTS :] = m.MAX_OUTBOUND_THRUST * uniform(count, m.KNOT_COUNT)
        return Start(state, self._observe(state, normal(uniform(count, self.noise_size))))

    def step(self, state: Tensor, action: Tensor, noise: Tensor) -> Step:
        outbound = self.forced(state)
        after = m.move(state, outbound, self.max_turn * action[:, 0], noise[:, 0])
        distance = torch.hypot(after[:, m.X], after[:, m.Y])
        home = ~outbound & (distance <= self.home_radius)
        progress = torch.hypot(state[:, m.X], state[:, m.Y]) - distance
        reward = torch.where(outbound, 0.0, progress + m.HOME_REWARD * home)
        timed_out = (after[:, m.STEPS] >= state[:, m.OUTBOUND] + self.inbound_steps) & ~home
        return Step(after, self._observe(after, noise), reward, home, timed_out, home.clone())

    def step_compiled(self, state: Tensor, action: Tensor, noise: Tensor) -> Step:
        settings = self.inbound_steps, self.max_turn, self.home_radius, self.sensor_noise
        return self.run_kernel(kernel.step, state, action, noise, *map(float, settings))

    def forced(self, state: Tensor) -> Tensor:
        return state[:, m.STEPS] < state[:, m.OUTBOUND]

    def for_evaluation(self) -> Self:
        return replace(self, min_outbound_fraction=1.0)

    def reference_controller(self) -> Controller:
        return StoneCircuit(self.max_turn)

    def draw(self, axes: Axes, flights: list[Flight]) -> None:
        inbound = []
        for states, success in flights:
            turning_point = min(int(states[0, m.OUTBOUND] - states[0, m.STEPS]), len(states) - 1)
            turning_point = max(turning_point, 0)
            axes.plot(*states[: turning_point + 1, [m.X, m.Y]].T, color="0.75", lw=1, zorder=1)
            inbound.append(Flight(states[turning_point:], success))
        axes.plot([], [], color="0.75", label="forced way out")
        draw_paths(axes, inbound, lambda states: states[:, [m.X, m.Y]], "came home", "lost")
        mark_goal(axes, self.home_radius, "home")
        farthest = max(np.abs(flight.states[:, [m.X, m.Y]]).max() for flight in flights)
        reach = max(0.7 * self.outbound_steps, 1.05 * farthest)
        axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal", xlabel="x", ylabel="y")

    def _observe(self, state: Tensor, noise: Tensor) -> Tensor:
        senses = m.sense(state)
        if self.sensor_noise:
            senses += self.sensor_noise * noise[:, 1:]
        return torch.cat([senses, (~self.forced(state)).float().unsqueeze(1)], 1)
