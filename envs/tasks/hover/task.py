"""Hovering with late senses, through sudden torque pulses."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from ...drawing import draw_paths
from ...maths import normal
from ...task import Axes, Controller, Flight, Start, Step, Task, Uniform
from . import kernel
from . import model as m
from .reference import level


@dataclass(frozen=True, kw_only=True)
class Hover(Task):
    """Stay upright and in place. The fly sets its four wing controls once a wingbeat.

    It senses the direction of gravity (3), the sine and cosine of its heading, its angular
    velocity (3, in 10 rad/s), velocity (3, in 0.1 m/s) and position (3, in cm). Vectors are in
    the body's frame.
    """

    delay: Annotated[int, Field(ge=0, le=100)] = 1  # wingbeats
    pulses: Annotated[int, Field(ge=0, le=100)] = 2  # in each episode
    pulse_strength: Annotated[float, Field(ge=0)] = 7000.0  # rad/s²
    pulse_seconds: Annotated[float, Field(ge=0)] = 0.007
    start_spin: Annotated[float, Field(ge=0)] = 10.0  # rad/s, the most about each axis
    max_control_degrees: Annotated[float, Field(ge=0.01, le=90)] = 15.0
    episode_steps: Annotated[int, Field(ge=1, le=1_000_000)] = 109

    action_size = 4
    observation_shape = (m.SENSES,)
    step_seconds = m.WINGBEAT_SECONDS

    def starts(self, uniform: Uniform, count: int) -> Start:
        spin = self.start_spin * (2.0 * uniform(count, 3) - 1.0)
        body = spin.new_zeros(count, m.PULSES)
        body[:, m.SPIN : m.ROTATION] = spin
        body[:, m.ROTATION : m.STEPS : 4] = 1.0
        # Each pulse starts in the first half of its share of the episode, leaving time to recover.
        share = self.episode_steps * m.WINGBEAT_SECONDS / max(self.pulses, 1)
        order = torch.arange(self.pulses, device=spin.device).unsqueeze(1)
        onset = share * (order + 0.5 * uniform(count, self.pulses, 1))
        axis = torch.nn.functional.normalize(normal(uniform(count, self.pulses, 3)), dim=2)
        schedule = torch.cat([onset, self.pulse_strength * axis], 2).flatten(1)
        senses = m.sense(body)
        return Start(torch.cat([body, schedule, *[senses] * self.delay], 1), senses)

    def step(self, state: Tensor, action: Tensor, noise: Tensor) -> Step:
        after = m.fly_one_beat(state, self._max_control * action, self.pulses, self.pulse_seconds)
        start = m.PULSES + m.PULSE_SIZE * self.pulses
        queue = torch.cat([after[:, start:], m.sense(after)], 1)
        after[:, start:] = queue[:, m.SENSES :]
        observation = queue[:, : m.SENSES].contiguous()
        fallen = after[:, m.UPRIGHT] < m.LOWEST_UPRIGHT
        survived = (after[:, m.STEPS] >= self.episode_steps) & ~fallen
        return Step(after, observation, m.reward(after, action), fallen, survived, survived.clone())

    def step_compiled(self, state: Tensor, action: Tensor, noise: Tensor) -> Step:
        settings = self._max_control, self.pulses, float(self.pulse_seconds), self.episode_steps
        return self.run_kernel(kernel.step, state, action, noise, *settings)

    def reference_controller(self) -> Controller:
        return lambda observation, is_init: (level(observation) / self._max_control).clamp(-1, 1)

    def draw(self, axes: Axes, flights: list[Flight]) -> None:
        def tilt_in_time(states: np.ndarray) -> np.ndarray:
            tilt = np.degrees(np.arccos(states[:, m.UPRIGHT].clip(-1.0, 1.0)))
            return np.column_stack([beat * states[:, m.STEPS], tilt])

        beat, limit = 1000 * m.WINGBEAT_SECONDS, math.degrees(math.acos(m.LOWEST_UPRIGHT))
        draw_paths(axes, flights, tilt_in_time, "stayed up", "fell")
        axes.axhline(limit, color="0.5", linestyle="--", linewidth=1, label="limit")
        axes.set(xlim=(0, beat * (self.episode_steps + 1)), ylim=(0, 1.2 * limit))
        axes.set(xlabel="time (ms)", ylabel="tilt (degrees)")

    @property
    def _max_control(self) -> float:
        return math.radians(self.max_control_degrees)
