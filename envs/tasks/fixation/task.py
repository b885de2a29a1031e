"""Keeping a drifting dark bar straight ahead, seen through a ring of ommatidia."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from ...drawing import draw_paths
from ...maths import normal, wrap_angle
from ...task import Axes, Controller, Flight, Start, Step, Task, Uniform
from . import kernel
from . import model as m
from .reference import turn_to_the_dark


@dataclass(frozen=True, kw_only=True)
class Fixation(Task):
    """Turn towards a bar. The one action is the yaw rate, and the reward is cos(bearing).

    The observation is `[2, 80]`: the luminance at each ommatidium, and its change since the last
    frame. Ommatidia run from behind, round the right side to the front, and on round the left.
    """

    delay: Annotated[int, Field(ge=0, le=100)] = 2  # steps of 20 ms
    max_yaw_degrees: Annotated[float, Field(ge=0.01)] = 500.0  # a second
    min_bar_degrees: Annotated[float, Field(ge=0, le=180)] = 15.0
    max_bar_degrees: float = 30.0
    drift_degrees: Annotated[float, Field(ge=0)] = 90.0  # a second: the spread of the bar's speed
    drift_seconds: Annotated[float, Field(ge=0.001)] = 0.5  # how long that speed persists
    episode_steps: Annotated[int, Field(ge=1, le=1_000_000)] = 150

    action_size = 1
    observation_shape = (2, m.OMMATIDIA)
    step_seconds = m.STEP_SECONDS
    noise_size = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("max_bar_degrees", self.min_bar_degrees, 180.0)

    def starts(self, uniform: Uniform, count: int) -> Start:
        bearing, width, drift = uniform(3, count)
        state = bearing.new_zeros(count, m.BEARING + self.delay + 2)
        state[:, m.DRIFT] = math.radians(self.drift_degrees) * normal(drift)
        width = self.min_bar_degrees + (self.max_bar_degrees - self.min_bar_degrees) * width
        state[:, m.WIDTH] = width.deg2rad()
        state[:, m.BEARING :] = math.tau * (bearing.unsqueeze(1) - 0.5)
        light = m.luminance(state[:, m.BEARING], state[:, m.WIDTH])
        return Start(state, torch.stack([light, torch.zeros_like(light)], 1))

    def step(self, state: Tensor, action: Tensor, noise: Tensor) -> Step:
        max_yaw, persistence, jolt = self._rates()
        after = state.clone()
        after[:, m.DRIFT] = persistence * state[:, m.DRIFT] + jolt * noise[:, 0]
        slip = after[:, m.DRIFT] - max_yaw * action[:, 0]
        after[:, m.BEARING] = bearing = wrap_angle(state[:, m.BEARING] + m.STEP_SECONDS * slip)
        after[:, m.BEARING + 1 :] = state[:, m.BEARING : -1]
        after[:, m.STEPS] += 1.0
        after[:, m.STEPS_AHEAD] += bearing.abs() <= m.AHEAD

        light, earlier = (m.luminance(after[:, seen], after[:, m.WIDTH]) for seen in (-2, -1))
        observation = torch.stack([light, light - earlier], 1)
        over = after[:, m.STEPS] >= self.episode_steps
        success = over & (after[:, m.STEPS_AHEAD] >= m.SHARE_AHEAD * self.episode_steps)
        return Step(after, observation, bearing.cos(), torch.zeros_like(over), over, success)

    def step_compiled(self, state: Tensor, action: Tensor, noise: Tensor) -> Step:
        settings = *self._rates(), self.episode_steps
        return self.run_kernel(kernel.step, state, action, noise, *settings)

    def reference_controller(self) -> Controller:
        return partial(turn_to_the_dark, math.radians(self.max_yaw_degrees))

    def draw(self, axes: Axes, flights: list[Flight]) -> None:
        def bearing_in_time(states: np.ndarray) -> np.ndarray:
            bearing = np.degrees(states[:, m.BEARING])
            # Break the line where the bar passes behind the fly.
            bearing[1:-1][abs(np.diff(bearing[:-1])) > 180.0] = np.nan
            return np.column_stack([m.STEP_SECONDS * states[:, m.STEPS], bearing])

        ahead = math.degrees(m.AHEAD)
        axes.axhspan(-ahead, ahead, color="#e9a23b", alpha=0.2, linewidth=0, label="ahead")
        draw_paths(axes, flights, bearing_in_time, "held the bar", "did not")
        axes.set(xlim=(0, m.STEP_SECONDS * (self.episode_steps + 1)), ylim=(-180, 180))
        axes.set(xlabel="time (s)", ylabel="bearing of the bar (degrees)")
        axes.set_yticks(range(-180, 181, 90))

    def _rates(self) -> tuple[float, float, float]:
        """The top yaw rate, and the two terms of the drift's Ornstein–Uhlenbeck step."""
        persistence = math.exp(-m.STEP_SECONDS / self.drift_seconds)
        jolt = math.radians(self.drift_degrees) * math.sqrt(1.0 - persistence**2)
        return math.radians(self.max_yaw_degrees), persistence, jolt
