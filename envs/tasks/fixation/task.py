"""Keeping a drifting dark bar straight ahead, seen through a ring of ommatidia."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch
from torch import Tensor

from ...drawing import draw_paths
from ...task import Controller, Flight, Start, Step, Task, compiled, kernel_part, normal, wrap_angle

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Columns of the state, in radians. The bar's bearing, positive to the left, is followed by its
# earlier values, newest first. The eye sees the last two.
DRIFT, WIDTH, STEPS, STEPS_AHEAD, BEARING = range(5)

_STEP_SECONDS = 0.02
_OMMATIDIA = 80
_SPACING = math.tau / _OMMATIDIA
_MIDDLE = (_OMMATIDIA - 1) / 2
_BLUR = math.radians(5.0) / (2 * math.sqrt(math.log(2)))  # σ√2, for a half-maximum width of 5°
_AHEAD, _SHARE_AHEAD = math.radians(30.0), 0.8  # what success takes
_REFERENCE_GAIN = 10.0  # 1/s

# The compiled step reads a blurred edge from a table, which is right to 1e-6.
_EDGE_REACH, _EDGE_CELLS = 3.5 * _BLUR, 2048
_EDGE = np.array(
    [math.erf(x / _BLUR) / 2 for x in np.linspace(-_EDGE_REACH, _EDGE_REACH, _EDGE_CELLS + 1)]
)


@dataclass(frozen=True, kw_only=True)
class Fixation(Task):
    """Turn towards a bar. The one action is the yaw rate, and the reward is cos(bearing).

    The observation is `[2, 80]`: the luminance at each ommatidium, and its change since the last
    frame. Ommatidia run from behind, round the right side to the front, and on round the left.
    """

    delay: int = 2  # steps of 20 ms
    max_yaw_degrees: float = 500.0  # a second
    min_bar_degrees: float = 15.0
    max_bar_degrees: float = 30.0
    drift_degrees: float = 90.0  # a second: the standard deviation of the bar's own speed
    drift_seconds: float = 0.5  # how long that speed persists
    episode_steps: int = 150

    action_size: ClassVar[int] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("delay", 0, 100)
        self.require("max_yaw_degrees", 0.01)
        self.require("min_bar_degrees", 0.0, 180.0)
        self.require("max_bar_degrees", self.min_bar_degrees, 180.0)
        self.require("drift_degrees", 0.0)
        self.require("drift_seconds", 0.001)
        self.require("episode_steps", 1, 1e6)

    @property
    def observation_shape(self) -> tuple[int, ...]:
        return (2, _OMMATIDIA)

    @property
    def noise_size(self) -> int:
        return 1

    @property
    def step_seconds(self) -> float:
        return _STEP_SECONDS

    def starts(self, uniform: Callable[..., Tensor], count: int) -> Start:
        bearing, width, drift = uniform(3, count)
        state = bearing.new_zeros(count, BEARING + self.delay + 2)
        state[:, DRIFT] = math.radians(self.drift_degrees) * normal(drift)
        width = self.min_bar_degrees + (self.max_bar_degrees - self.min_bar_degrees) * width
        state[:, WIDTH] = width.deg2rad()
        state[:, BEARING:] = math.tau * (bearing.unsqueeze(1) - 0.5)
        light = luminance(state[:, BEARING], state[:, WIDTH])
        return Start(state, torch.stack([light, torch.zeros_like(light)], 1))

    def step(self, state: Tensor, action: Tensor, noise: Tensor) -> Step:
        max_yaw, persistence, jolt = self._rates()
        after = state.clone()
        after[:, DRIFT] = persistence * state[:, DRIFT] + jolt * noise[:, 0]
        slip = after[:, DRIFT] - max_yaw * action[:, 0]
        after[:, BEARING] = bearing = wrap_angle(state[:, BEARING] + _STEP_SECONDS * slip)
        after[:, BEARING + 1 :] = state[:, BEARING:-1]
        after[:, STEPS] += 1.0
        after[:, STEPS_AHEAD] += bearing.abs() <= _AHEAD

        light, earlier = (luminance(after[:, seen], after[:, WIDTH]) for seen in (-2, -1))
        observation = torch.stack([light, light - earlier], 1)
        over = after[:, STEPS] >= self.episode_steps
        success = over & (after[:, STEPS_AHEAD] >= _SHARE_AHEAD * self.episode_steps)
        return Step(after, observation, bearing.cos(), torch.zeros_like(over), over, success)

    def step_compiled(self, state: Tensor, action: Tensor, noise: Tensor) -> Step:
        return self.run_kernel(_step, state, action, noise, *self._rates(), self.episode_steps)

    def reference_controller(self) -> Controller:
        def turn_to_the_dark(observation: Tensor, is_init: Tensor) -> Tensor:
            dark, directions = 1.0 - observation[:, 0], _directions(observation.device)
            bearing = torch.atan2(dark @ directions.sin(), dark @ directions.cos())
            rate = _REFERENCE_GAIN * bearing.unsqueeze(1)
            return (rate / math.radians(self.max_yaw_degrees)).clamp(-1.0, 1.0)

        return turn_to_the_dark

    def draw(self, axes: "Axes", flights: list[Flight]) -> None:
        def bearing_in_time(states: np.ndarray) -> np.ndarray:
            bearing = np.degrees(states[:, BEARING])
            # Break the line where the bar passes behind the fly.
            bearing[1:-1][abs(np.diff(bearing[:-1])) > 180.0] = np.nan
            return np.column_stack([_STEP_SECONDS * states[:, STEPS], bearing])

        ahead = math.degrees(_AHEAD)
        axes.axhspan(-ahead, ahead, color="#e9a23b", alpha=0.2, linewidth=0, label="ahead")
        draw_paths(axes, flights, bearing_in_time, "held the bar", "did not")
        axes.set(xlim=(0, _STEP_SECONDS * (self.episode_steps + 1)), ylim=(-180, 180))
        axes.set(xlabel="time (s)", ylabel="bearing of the bar (degrees)")
        axes.set_yticks(range(-180, 181, 90))

    def _rates(self) -> tuple[float, float, float]:
        """The top yaw rate, and the two terms of the drift's Ornstein–Uhlenbeck step."""
        persistence = math.exp(-_STEP_SECONDS / self.drift_seconds)
        jolt = math.radians(self.drift_degrees) * math.sqrt(1.0 - persistence**2)
        return math.radians(self.max_yaw_degrees), persistence, jolt


def luminance(bearing: Tensor, width: Tensor) -> Tensor:
    """A dark bar on white, blurred by each ommatidium's Gaussian, as `[envs, 80]`."""
    offset = wrap_angle(bearing.unsqueeze(1) - _directions(bearing.device))
    half = 0.5 * width.unsqueeze(1)
    return 1.0 - 0.5 * (((offset + half) / _BLUR).erf() - ((offset - half) / _BLUR).erf())


def _directions(device: torch.device) -> Tensor:
    return _SPACING * (torch.arange(_OMMATIDIA, device=device) - _MIDDLE)


@compiled
def _step(
    state: np.ndarray,
    action: np.ndarray,
    noise: np.ndarray,
    observation: np.ndarray,
    reward: np.ndarray,
    flags: np.ndarray,
    max_yaw: float,
    persistence: float,
    jolt: float,
    episode_steps: int,
) -> None:
    for i in range(len(state)):
        state[i, DRIFT] = persistence * state[i, DRIFT] + jolt * noise[i, 0]
        bearing = state[i, BEARING] + _STEP_SECONDS * (state[i, DRIFT] - max_yaw * action[i, 0])
        bearing -= math.tau * np.rint(bearing / math.tau)
        for column in range(state.shape[1] - 1, BEARING, -1):
            state[i, column] = state[i, column - 1]
        state[i, BEARING] = bearing
        state[i, STEPS] += 1
        state[i, STEPS_AHEAD] += abs(bearing) <= _AHEAD
        reward[i] = math.cos(bearing)
        flags[0, i], flags[1, i] = False, state[i, STEPS] >= episode_steps
        flags[2, i] = flags[1, i] and state[i, STEPS_AHEAD] >= _SHARE_AHEAD * episode_steps

        for eye in range(_OMMATIDIA):
            observation[i, 0, eye], observation[i, 1, eye] = 1.0, 0.0
        # Only ommatidia near the bar see anything but white.
        half = 0.5 * state[i, WIDTH]
        reach = half + _EDGE_REACH
        for age in range(2):
            seen = state[i, age - 2]
            first = int(np.ceil((seen - reach) / _SPACING + _MIDDLE))
            for eye in range(first, first + int(2 * reach / _SPACING) + 1):
                offset = seen - _SPACING * (eye - _MIDDLE)
                shade = _edge(offset + half) - _edge(offset - half)
                observation[i, 0, eye % _OMMATIDIA] -= (1 - age) * shade
                observation[i, 1, eye % _OMMATIDIA] += (2 * age - 1) * shade


@kernel_part
def _edge(offset: float) -> float:
    place = (offset + _EDGE_REACH) * (_EDGE_CELLS / (2 * _EDGE_REACH))
    cell = min(max(int(place), 0), _EDGE_CELLS - 1)
    return _EDGE[cell] + min(max(place - cell, 0.0), 1.0) * (_EDGE[cell + 1] - _EDGE[cell])
