"""What a fly task must define. `FlyEnv` turns one into a TorchRL env."""

import glob
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self, get_args, get_origin

import numba
import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Sums may be reordered, so that loops vectorise, but NaN and infinity keep their meaning.
_KERNEL_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "fastmath": {"contract", "reassoc", "nsz", "arcp"},
}


class Start(NamedTuple):
    state: Tensor  # [envs, state size], float32
    observation: Tensor  # [envs, *observation_shape]


class Step(NamedTuple):
    state: Tensor
    observation: Tensor
    reward: Tensor  # [envs]
    terminated: Tensor  # [envs], bool, like the two below
    truncated: Tensor
    success: Tensor  # true only on the last step of a successful episode


class Flight(NamedTuple):
    """One recorded episode."""

    states: np.ndarray  # [steps + 1, state size]
    success: bool


Controller = Callable[[Tensor, Tensor], Tensor]
"""Maps `(observation, is_init)` to actions. It may keep a memory, which `is_init` clears."""


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """The equations of a task, as pure functions of a state with one row for each env.

    The dataclass fields are the task's settings, and become its `env.*` config keys. Actions reach
    `step` already clipped to [-1, 1]. `starts` and `step` must not read a tensor's value on the
    host (no `.item()`, no boolean indexing), so that a rollout on a GPU never waits.
    """

    action_size: ClassVar[int]
    evaluation_episodes: ClassVar[int] = 256
    has_forced_steps: ClassVar[bool] = False

    def __post_init__(self) -> None:
        """Refuse settings of the wrong type. Extend it with `require` to check their ranges."""
        for field in fields(self):
            name, kind, value = field.name, field.type, getattr(self, field.name)
            if get_origin(kind) is Literal and value not in get_args(kind):
                choices = ", ".join(map(str, get_args(kind)))
                raise ValueError(f"unknown {name} {value!r}: choose from {choices}")
            if kind is int and (isinstance(value, bool) or not isinstance(value, Integral)):
                raise ValueError(f"{name} must be a whole number, not {value!r}")
            if kind is bool and not isinstance(value, bool):
                raise ValueError(f"{name} must be true or false, not {value!r}")

    @property
    @abstractmethod
    def observation_shape(self) -> tuple[int, ...]: ...

    @property
    def noise_size(self) -> int:
        """How many standard normal draws `step` needs for each env."""
        return 0

    @property
    @abstractmethod
    def step_seconds(self) -> float:
        """The simulated time of one step."""

    @abstractmethod
    def starts(self, uniform: Callable[..., Tensor], count: int) -> Start:
        """`count` new episodes. `uniform(*shape)` draws from U(0, 1) on the env's device."""

    @abstractmethod
    def step(self, state: Tensor, action: Tensor, noise: Tensor) -> Step:
        """One step in plain torch, on any device. It leaves its arguments unchanged."""

    def step_compiled(self, state: Tensor, action: Tensor, noise: Tensor) -> Step:
        """The same as `step`, for the CPU. Override it with `run_kernel` to go faster."""
        return self.step(state, action, noise)

    def forced(self, state: Tensor) -> Tensor:
        """Where the next action will be ignored, as `[envs]`. Set `has_forced_steps` to use it."""
        return torch.zeros_like(state[:, 0], dtype=torch.bool)

    def for_evaluation(self) -> Self:
        """The task as it is scored, where that differs from training."""
        return self

    @abstractmethod
    def reference_controller(self) -> Controller:
        """A policy that is not learnt, to compare agents with."""

    @abstractmethod
    def draw(self, axes: "Axes", flights: list[Flight]) -> None:
        """Plot recorded episodes. With one unfinished flight, this is also the rendered frame."""

    def run_kernel(
        self, kernel: Any, state: Tensor, action: Tensor, noise: Tensor, *constants: Any
    ) -> Step:
        """Call `kernel(state, action, noise, observation, reward, flags, *constants)`.

        The kernel updates `state`, which is a copy, and fills the rest. The rows of `flags` are
        terminated, truncated and success.
        """
        count = state.shape[0]
        following = state.numpy().copy()
        observation = np.empty((count, *self.observation_shape), np.float32)
        reward, flags = np.empty(count, np.float32), np.empty((3, count), np.bool_)
        kernel(following, action.numpy(), noise.numpy(), observation, reward, flags, *constants)
        return Step(*map(torch.from_numpy, (following, observation, reward, *flags)))

    def require(self, name: str, low: float, high: float = math.inf) -> None:
        """Refuse a setting that is not a finite number in [low, high]."""
        value = getattr(self, name)
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not (is_number and math.isfinite(value) and low <= float(value) <= high):
            wanted = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
            raise ValueError(f"{name} must be a number {wanted}, not {value!r}")


def compiled(function: Callable[..., Any]) -> Any:
    """Compile a step kernel with Numba, and cache it on disk."""
    # Numba's cache notices edits only to the kernel's own file, but bakes in imported constants.
    # So the cached name covers the task's other files too, such as plume_*.py for plume_kernel.py.
    path = Path(function.__code__.co_filename)
    family = sorted(path.parent.glob(glob.escape(path.stem.split("_")[0]) + "*.py"))
    function.__qualname__ += f"_{zlib.crc32(b''.join(map(Path.read_bytes, family))):x}"
    return numba.njit(cache=True, nogil=True, **_KERNEL_OPTIONS)(function)


def kernel_part(function: Callable[..., Any]) -> Any:
    """Mark a function that only kernels call. It compiles much sooner than a kernel does."""
    return register_jitable(**_KERNEL_OPTIONS)(function)


def wrap_angle(angle: Tensor) -> Tensor:
    """The same direction, in [−π, π]."""
    return angle - math.tau * (angle / math.tau).round()


def normal(uniform: Tensor) -> Tensor:
    """Standard normal draws, made from uniform ones."""
    return math.sqrt(2.0) * (2.0 * uniform - 1.0).clamp(min=-1.0 + 1e-7).erfinv()
