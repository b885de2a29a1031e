"""Draws groups of runs: side by side with their learning curves, or against a setting."""

import math
from collections.abc import Iterator
from itertools import cycle, product
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from ..intervals import Estimate, bootstrap_bounds, interquartile_mean
from ..runs.curves import Curve
from ..runs.plots import binned, stacked_panels
from .compare_groups import rank
from .tables import printable

_POINTS, _MOST_TICKS = 50, 12
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#30343b")
_TITLE = "Interquartile means over runs, with 95% bootstrap intervals"


class Point(NamedTuple):
    x: Any
    estimate: Estimate
    scores: np.ndarray  # of each run


def aligned(curves: list[Curve]) -> tuple[np.ndarray, np.ndarray]:
    """Frames [point] and values [run, point], over the frames that every run has covered."""
    first, last = max(c.frames[0] for c in curves), min(c.frames[-1] for c in curves)
    grid = np.linspace(first, max(first, last), _POINTS)
    # Neighbours are averaged first, or a long run's curve would be a sample of its noise.
    smooth = ([binned(z, c.weights, _POINTS) for z in (c.frames, c.values)] for c in curves)
    return grid, np.array([np.interp(grid, frames, values) for frames, values in smooth])


def plot_comparison(
    points: dict[str, Point], metric: str, curves: dict[str, list[Curve]], followed: str
) -> Figure:
    """The scores, below the learning curves if there are any."""
    height = 0.6 + 0.3 * len(points)
    heights = (3.2, height) if curves else (height,)
    figure, panels = stacked_panels(9.0, 0.8 + sum(heights), len(heights), height_ratios=heights)
    learning, final = panels[0], panels[-1]
    for row, (name, (dashes, colour)) in enumerate(zip(points, _styles(), strict=False)):
        if known := [curve for curve in curves.get(name, ()) if len(curve.frames)]:
            frames, values = aligned(known)
            learning.plot(frames, interquartile_mean(values), color=colour, linestyle=dashes)
            if len(values) > 1:
                bounds = bootstrap_bounds(values, interquartile_mean)
                learning.fill_between(frames, *bounds, color=colour, alpha=0.18, linewidth=0)
        _, (value, low, high), scores = points[name]
        final.plot(scores, [row] * len(scores), "|", color=colour, markersize=9)
        if low is not None:
            final.plot([low, high], [row, row], color=colour, linestyle=dashes)
        final.plot(value, row, "o", color=colour)
    if curves:
        learning.set(xlabel="frames", ylabel=followed)
        learning.xaxis.set_major_formatter(EngFormatter(sep=""))
    panels[0].set_title(_TITLE, fontsize=10)
    final.set_yticks(range(len(points)), list(points), parse_math=False)
    final.set_ylim(len(points) - 0.5, -0.5)
    final.set_xlabel(f"{metric} (a tick for each run)", parse_math=False)
    return figure


def plot_lines(
    tasks: dict[str, dict[str, list[Point]]], key: str, metric: str, is_share: bool
) -> Figure:
    """A panel for each task, in which each method is a line against the setting `key`."""
    names = list(dict.fromkeys(name for lines in tasks.values() for name in lines))
    styles, handles = dict(zip(names, _styles(), strict=False)), {}
    height = 1.0 + 3.0 * len(tasks) + 0.22 * len(names)
    figure, panels = stacked_panels(7.5, height, len(tasks), sharex=True)
    values = [point.x for lines in tasks.values() for line in lines.values() for point in line]
    places = _place_on_axis(panels[-1], key, values)
    for axes, (task, lines) in zip(panels, tasks.items(), strict=True):
        if is_share:
            axes.axhline(1, color="grey", linewidth=0.8)
        for name, line in lines.items():
            dashes, colour = styles[name]
            x = [places[repr(point.x)] for point in line]
            value, low, high = np.array([point.estimate for point in line], float).T
            (handles[name],) = axes.plot(x, value, marker="o", color=colour, linestyle=dashes)
            axes.fill_between(x, low, high, color=colour, alpha=0.12, linewidth=0)
            axes.vlines(x, low, high, color=colour, alpha=0.6, linewidth=1)
        axes.set_title(printable(task), fontsize=10, parse_math=False)
        axes.set_ylabel(metric, parse_math=False)
    figure.suptitle(_TITLE, fontsize=10)
    legend = figure.legend(
        handles.values(), [""] * len(handles), loc="outside lower center", frameon=False
    )
    for text, name in zip(legend.get_texts(), handles, strict=True):
        text.set(text=printable(name), parse_math=False)
    return figure


def _place_on_axis(axes: Any, key: str, values: list[Any]) -> dict[str, float]:
    """Where each value lies, by its repr. Those that are not all numbers are evenly spaced."""
    values = sorted({repr(value): value for value in values}.values(), key=rank)
    is_numeric = all(type(value) in (int, float) and math.isfinite(value) for value in values)
    places = values if is_numeric else range(len(values))
    if is_numeric and key.endswith("sparsity") and values[0] >= 0 and 0.9 <= values[-1] < 1:
        # By the logarithm of density, or 0.9, 0.95 and 0.99 would crowd together.
        scale = (lambda x: -np.log(np.maximum(1 - x, 1e-12)), lambda y: 1 - np.exp(-y))
        axes.set_xscale("function", functions=scale)
    elif is_numeric and 0 < 10 * values[0] <= values[-1]:
        axes.set_xscale("log")
    # Values that a search has drawn may lie too close together for a label each.
    if not is_numeric or (len(values) <= _MOST_TICKS and all(map(_is_round, values))):
        labels = [f"{v:g}" if is_numeric else printable(str(v)) for v in values]
        axes.set_xticks(places, labels, parse_math=False)
        axes.minorticks_off()
    axes.set_xlabel(key, parse_math=False)
    return dict(zip(map(repr, values), places, strict=True))


def _is_round(value: float) -> bool:
    return value == int(value) or value == float(f"{value:.4g}")


def _styles() -> Iterator[tuple[str, str]]:
    return cycle(product(("-", "--", ":"), _COLOURS))
