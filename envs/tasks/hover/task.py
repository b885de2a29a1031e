"""Hovering with late senses, through sudden torque pulses."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch
from torch import Tensor

from ...drawing import draw_paths
from ...task import Controller, Flight, Start, Step, Task, normal
from . import kernel as hover_kernel
from . import model as m

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, kw_only=True)
class Hover(Task):
    """Stay upright and in place. The fly sets its four wing controls once a wingbeat.

    It senses the direction of gravity (3), the sine and cosine of its heading, its angular
    velocity (3, in 10 rad/s), velocity (3, in 0.1 m/s) and position (3, in cm). Vectors are in
    the body's frame.
    """

    delay: int = 1  # wingbeats
    pulses: int = 2  # in each episode
    pulse_strength: float = 7000.0  # rad/s²
    pulse_seconds: float = 0.007
    start_spin: float = 10.0  # rad/s, the most about each axis
    max_control_degrees: float = 15.0
    episode_steps: int = 109

    action_size: ClassVar[int] = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("delay", 0, 100)
        self.require("pulses", 0, 100)
        self.require("pulse_strength", 0.0)
        self.require("pulse_seconds", 0.0)
        self.require("start_spin", 0.0)
        self.require("max_control_degrees", 0.01, 90.0)
        self.require("episode_steps", 1, 1e6)

    @property
    def observation_shape(self) -> tuple[int, ...]:
        return (m.SENSES,)

    @property
    def step_seconds(self) -> float:
        return m.WINGBEAT_SECONDS

    def starts(self, uniform: Callable[..., Tensor], count: int) -> Start:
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
        return self.run_kernel(hover_kernel.step, state, action, noise, *settings)

    def reference_controller(self) -> Controller:
        return lambda observation, is_init: (_level(observation) / self._max_control).clamp(-1, 1)

    def draw(self, axes: "Axes", flights: list[Flight]) -> None:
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


def _level(observation: Tensor) -> Tensor:
    """Proportional-derivative control of attitude and height, as wing angles in radians."""
    down, heading, spin, velocity, position = observation.split([3, 2, 3, 3, 3], 1)
    up, (sin, cos) = -down, heading.unbind(1)
    # The rotation's rows are the world's axes in the body's frame. The body's x has no part along
    # the horizontal direction to the left of its heading.
    left = torch.stack([torch.zeros_like(sin), up[:, 2], -up[:, 1]], 1)
    left = torch.nn.functional.normalize(left)
    ahead = torch.linalg.cross(left, up)
    x = cos.unsqueeze(1) * ahead - sin.unsqueeze(1) * left
    y = sin.unsqueeze(1) * ahead + cos.unsqueeze(1) * left
    error = 0.5 * torch.stack([up[:, 1] - y[:, 2], x[:, 2] - up[:, 0], y[:, 0] - x[:, 1]], 1)

    wanted = -3600.0 * error - 84.0 * m.SPIN_UNIT * spin
    steering = wanted @ wanted.new_tensor(np.linalg.inv(m.ACCELERATION[3:, 7:])).T
    height = m.VELOCITY_UNIT * velocity + 5.0 * m.POSITION_UNIT * position
    return torch.cat([-(up * height).sum(1, keepdim=True), steering], 1)
