"""A run's learning curve, from its training episodes or its periodic evaluations."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

AREAS = ("area_return", "area_success")
_READ = ("frames", "episodes", "episode_return", "success", "eval/return", "eval/success")

Rows = Sequence[Mapping[str, Any]]


class Curve(NamedTuple):
    """One entry for each evaluation, or for each iteration in which an episode ended."""

    frames: np.ndarray
    values: np.ndarray
    weights: np.ndarray


class Curves(NamedTuple):
    """Of one run."""

    training: Curve
    evaluation: Curve

    @property
    def is_evaluated(self) -> bool:
        return len(self.evaluation.frames) > 0


def followed_by(metric: str) -> str:
    """The curve that leads up to a score."""
    return "success" if metric in ("eval_success", "area_success") else "return"


def learning_curve(rows: Rows, followed: str, is_evaluated: bool) -> Curve:
    """Of "return" or "success", given the rows of a run's metrics."""
    name = f"eval/{followed}" if is_evaluated else followed.replace("return", "episode_return")
    rows = [row for row in rows if row.get(name) is not None]
    frames, values = (np.array([row[key] for row in rows], float) for key in ("frames", name))
    return Curve(frames, values, np.array([1 if is_evaluated else r["episodes"] for r in rows]))


def both_curves(rows: Rows, metric: str) -> Curves:
    return Curves(*(learning_curve(rows, followed_by(metric), kind) for kind in (False, True)))


def area(curve: Curve, frames: float) -> float:
    """The area under `curve` from 0 to `frames`, divided by `frames`. Its ends are held level."""
    x = np.concatenate([[0], curve.frames, [frames]])
    return float(np.trapezoid(np.pad(curve.values, 1, "edge"), x) / frames)


def areas(lines: Iterable[Mapping[str, Any]], frames: float) -> dict[str, float | None]:
    """Under the curves of the evaluations if there are any, and else under those of training."""
    rows, found = [{key: row.get(key) for key in _READ} for row in lines], {}
    for name in AREAS:
        both = both_curves(rows, name)
        curve = both.evaluation if both.is_evaluated else both.training
        found[name] = area(curve, frames) if len(curve.frames) else None
    return found
