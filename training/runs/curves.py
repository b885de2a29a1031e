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


def followed_by(metric: str) -> str:
    """The curve that leads up to a score."""
    return "success" if metric in ("eval_success", "area_success") else "return"


def learning_curve(rows: Rows, followed: str, is_evaluated: bool) -> Curve:
    """Of "return" or "success", given the rows of a run's metrics."""
    name = f"eval/{followed}" if is_evaluated else followed.replace("return", "episode_return")
    rows = [row for row in rows if row.get(name) is not None]
    frames, values = (np.array([row[key] for row in rows], float) for key in ("frames", name))
    return Curve(frames, values, np.array([1 if is_evaluated else r["episodes"] for r in rows]))


def area(curve: Curve, frames: float) -> float:
    """The area under `curve` from 0 to `frames`, divided by `frames`. Its ends are held level."""
    x = np.concatenate([[0], curve.frames, [frames]])
    return float(np.trapezoid(np.pad(curve.values, 1, "edge"), x) / frames)


def areas(lines: Iterable[Mapping[str, Any]], frames: float) -> dict[str, float | None]:
    """Under the curves of the evaluations if there are any, and else under those of training."""
    rows, found = [{key: row.get(key) for key in _READ} for row in lines], {}
    for name in AREAS:
        curves = (learning_curve(rows, followed_by(name), kind) for kind in (True, False))
        found[name] = next((area(curve, frames) for curve in curves if len(curve.frames)), None)
    return found
