"""What a fly task must define. `FlyEnv` turns one into a TorchRL env."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self, get_origin

import numpy as np
import torch
from pydantic import Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from torch import Tensor

from . import maths
from .backend import compiled, kernel_part  # noqa: F401  users' tasks import these four from here
from .maths import normal, wrap_angle  # noqa: F401
from .proof import Use, look_up, source_crc, uses

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes = Any

_STEP = "step", "observation_shape", "noise_size", "action_size"  # what a kernel relies on
# For each class with a kernel: what its step used at first, and whether its source is unproved.
_DEFINED: dict[type, tuple[list[Use], bool]] = {}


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
    observation_shape: ClassVar[tuple[int, ...]]
    step_seconds: ClassVar[float]  # simulated
    noise_size: ClassVar[int] = 0  # standard normal draws that `step` needs for each env
    evaluation_episodes: ClassVar[int] = 256
    has_forced_steps: ClassVar[bool] = False

    def __init_subclass__(cls, plain_crc: int | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "step_compiled" in vars(cls):
            _DEFINED[cls] = uses(cls, *_STEP), plain_crc is not None and plain_crc != crc_of(cls)

    def __post_init__(self) -> None:
        """Refuse settings that break their annotations. Extend it with `require` for the rest."""
        for name, adapter in _adapters(type(self)).items():
            _check(name, getattr(self, name), adapter)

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
    def draw(self, axes: Axes, flights: list[Flight]) -> None:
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
        limits = Field(ge=low if low > -math.inf else None, le=high if high < math.inf else None)
        _check(name, getattr(self, name), _adapter(Annotated[float, limits]))


def crc_of(kind: type) -> int:
    """The checksum of a built-in task's plain code."""
    paths = sorted(Path(inspect.getfile(kind)).parent.glob("[a-z]*.py"))
    plain = [path for path in paths if path.stem not in ("kernel", "reference")]
    return source_crc(*plain, Path(maths.__file__))


def objection(task: Task) -> str | None:
    """Why `step` may no longer be the one that the task's kernel was written for."""
    bases, settings = type(task).__mro__, {field.name for field in fields(task)}
    owner = next(base for base in bases if "step_compiled" in vars(base))
    for holder, name, value in uses(owner, *_STEP):
        if holder is owner and name not in settings:
            if below := [base for base in bases[: bases.index(owner)] if name in vars(base)]:
                return f"{below[0].__name__} overrides {name}"
            if name in vars(task) and not isinstance(value, cached_property):
                return f"{name} was replaced on the task"
    for base in filter(_DEFINED.__contains__, bases):
        used, is_edited = _DEFINED[base]
        if is_edited:
            return f"the source of {base.__name__} was edited after its kernel was proved"
        for holder, name, value in used:
            is_setting = name in settings and isinstance(holder, type)
            if not is_setting and look_up(holder, name) is not value:
                return f"{name} was replaced after {base.__name__} was defined"
    return None


@cache
def _adapters(kind: Any) -> dict[str, TypeAdapter[Any]]:
    """Whole numbers, flags, choices and limits are checked. A user's other settings are free."""
    types = {field.name: field.type for field in fields(kind)}
    hints = {name: t for name, t in types.items() if t in (int, bool) or get_origin(t) is Literal}
    for base in reversed(kind.__mro__):  # a subclass that only changes a default keeps the limits
        with suppress(Exception):  # such as a name that only a type checker knows
            for name, hint in inspect.get_annotations(base, eval_str=True).items():
                if any(isinstance(note, FieldInfo) for note in getattr(hint, "__metadata__", ())):
                    hints[name] = hint
    return {name: _adapter(hint) for name, hint in hints.items() if name in types}


def _adapter(hint: Any) -> TypeAdapter[Any]:
    return TypeAdapter(hint, config={"strict": True, "allow_inf_nan": False})


def _check(name: str, value: Any, adapter: TypeAdapter[Any]) -> None:
    try:
        adapter.validate_python(value.item() if isinstance(value, np.generic) else value)
    except ValidationError as error:
        schema, message = adapter.json_schema(), error.errors()[0]["msg"].removeprefix("Input ")
        kind = {"integer": "a whole number", "number": "a number"}.get(schema.pop("type", None))
        if "enum" in schema:
            choices = ", ".join(map(str, schema["enum"]))
            raise ValueError(f"unknown {name} {value!r}: choose from {choices}") from None
        if kind and schema.keys() == {"minimum", "maximum"}:
            message = "must be {} from {minimum:g} to {maximum:g}".format(kind, **schema)
        elif kind and schema.keys() == {"minimum"}:
            message = "must be {} of at least {minimum:g}".format(kind, **schema)
        raise ValueError(f"{name} {message}, not {value!r}") from None
