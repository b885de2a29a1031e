"""The plots of `learning.py`: a line through the medians, and a dot for each seed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from studies import DELAYS, SPARSITIES

Results = dict[str, list[dict[str, Any]]]


def _axes(ticks: Sequence[str], x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.set_xticks(range(len(ticks)), ticks)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _series(axes: Axes, scores: list[list[float]], shift: float = 0.0, **style: Any) -> None:
    places = np.arange(len(scores)) + shift
    (line,) = axes.plot(places, np.median(scores, 1), marker="o", **style)
    axes.plot(places, scores, ".", color=line.get_color(), alpha=0.45)


def sparsity(results: Results) -> Figure:
    def percent(label: str) -> list[float]:
        return [100 * result["success"] for result in results[label]]

    figure, axes = _axes([f"{s:.0%}" for s in SPARSITIES], "actor sparsity", "success on plume (%)")
    dense = percent("dense")
    axes.axhspan(min(dense), max(dense), color="0.92", zorder=0)
    axes.axhline(np.median(dense), color="0.3", linestyle="--", label="dense")
    for index, method in enumerate(["gradual", "static", "SET", "RigL", "narrow dense"]):
        scores = [percent(f"{method} {s}") for s in SPARSITIES]
        _series(axes, scores, 0.04 * (index - 2), label=method)
    axes.set_ylim(0, 102)
    axes.legend(frameon=False, ncols=2, loc="lower left")
    return figure


def delay(results: Results) -> Figure:
    figure, axes = _axes([*map(str, DELAYS)], "gradient delay (steps)", "return on CartPole-v1")
    _series(axes, [[result["return"] for result in results[f"delay {d}"]] for d in DELAYS])
    axes.set_ylim(0, 515)
    return figure


PLOTS = {"sparsity": sparsity, "delay": delay}
