"""What an iteration reports."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ..agents.algorithms.agent import Metrics


@dataclass(frozen=True)
class Stats:
    """One iteration. The episode figures are means, and None if no episode ended in it."""

    iteration: int
    frames: int
    seconds: float  # spent collecting and learning since training began
    frames_per_second: float
    episodes: int
    episode_return: float | None
    episode_length: float | None
    success: float | None
    actor_sparsity: float
    actor_active_weights: int
    metrics: dict[str, float] = field(repr=False)  # the loop body may add its own
    notes: tuple[str, ...] = ()  # such as why a TRPO step was refused
    critic_sparsity: float = 0.0
    critic_active_weights: int = 0


def merged(reports: list[Metrics | None]) -> tuple[dict[str, float], tuple[str, ...]]:
    """The mean of each number that the agent reported, and its messages."""
    numbers, notes = defaultdict(list), []
    for report in reports:
        for name, value in (report or {}).items():
            if isinstance(value, str):
                notes.append(value)
            else:
                numbers[f"agent/{name}"].append(as_number(name, value))
    return {name: sum(each) / len(each) for name, each in numbers.items()}, tuple(notes)


def as_number(name: str, value: Any) -> float:
    """A figure to log, which may come as a tensor or a NumPy scalar."""
    if type(value) is float:
        return value
    with suppress(TypeError, ValueError, RuntimeError):
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, str | bytes | bytearray):  # which `float` would parse
            return float(number)
    raise ValueError(f"the figure {name!r} must be one number, not {value!r:.80}")
