"""The pictures in a run's folder. Pyplot is never imported."""

import io
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from torch import Tensor, nn

from ...agents.algorithms.agent import Agent
from ...agents.masks.layers import masked_weights
from ...agents.surgery.chain import network_of
from ...envs.drawing import plot_flights
from ...envs.fly import FlyEnv
from ..evaluation import Evaluation
from .folder import CURVE, FLIGHTS, MASKS, scan_metrics, write_atomically

# Each panel's curves, by their names in the metrics and in its legend.
_PANELS = {
    "episode return": {"episode_return": "training", "eval/return": "evaluation"},
    "success": {"success": "training", "eval/success": "evaluation"},
    "sparsity": {"actor_sparsity": "actor", "critic_sparsity": "critic"},
}
_STYLES: dict[str, Any] = {
    "critic": {"color": "#d9731a", "linestyle": "--"},
    "evaluation": {"color": "#222222", "marker": ".", "linewidth": 1.0},
}
_COLOUR, _POINTS, _PIXELS, _MOST_MASKS = "#1f6fb2", 120, 256, 12


def draw_run(folder: Path, agent: Agent, env: object, evaluation: Evaluation | None) -> None:
    figures = {CURVE: plot_learning_curve(folder), MASKS: plot_masks(agent)}
    if evaluation is not None and isinstance(env, FlyEnv):
        figures[FLIGHTS] = plot_flights(env.task.for_evaluation(), evaluation.flights)
    for name, figure in figures.items():
        if figure is not None:
            figure.savefig(buffer := io.BytesIO(), format="png")
            write_atomically(folder / name, buffer.getvalue())


def plot_learning_curve(folder: Path) -> Figure | None:
    """Return, success and sparsity against frames. None if there is nothing to draw yet."""
    names = ["frames", "episodes", *(name for curves in _PANELS.values() for name in curves)]
    rows = (np.array([row.get(name) for name in names], float) for row, _ in scan_metrics(folder))
    columns = dict(zip(names, np.fromiter(rows, (float, len(names))).T, strict=True))
    shown = {name for name, y in columns.items() if np.isfinite(y).any()}
    if not any((columns[name] > 0).any() for name in _PANELS["sparsity"]):
        shown -= _PANELS["sparsity"].keys()
    if not (titles := [title for title, curves in _PANELS.items() if shown & curves.keys()]):
        return None
    figure, panels = stacked_panels(7.0, 0.6 + 1.9 * len(titles), len(titles), sharex=True)
    for axes, title in zip(panels, titles, strict=True):
        curves = {label: columns[name] for name, label in _PANELS[title].items() if name in shown}
        for label, values in curves.items():
            known = np.isfinite(values)
            x, y = columns["frames"][known], values[known]
            if label == "training":
                axes.plot(x, y, color=_COLOUR, alpha=0.25, linewidth=0.6)
                x, y = (binned(z, columns["episodes"][known], _POINTS) for z in (x, y))
            style = {"color": _COLOUR, "marker": "." if len(x) < 20 else None}
            axes.plot(x, y, label=label, **style | _STYLES.get(label, {}))
        if len(curves) > 1:
            axes.legend(frameon=False)
        axes.set(ylabel=title, ylim=None if title == "episode return" else (-0.03, 1.03))
    panels[-1].set_xlabel("frames")
    panels[-1].xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure


def plot_masks(agent: Agent) -> Figure | None:
    """Each weight matrix's mask, with active weights dark. None if no weight is masked."""
    masks = {role: found for role in ("actor", "critic") if (found := _masks(getattr(agent, role)))}
    if not masks:
        return None
    columns = min(max(map(len, masks.values())), 4)
    rows = {role: math.ceil(len(found) / columns) for role, found in masks.items()}
    height, first = sum(rows.values()), 1
    figure = Figure(figsize=(3.0 * columns, 3.3 * height), dpi=120, layout="constrained")
    for role, found in masks.items():
        for place, (path, mask) in enumerate(found, first):
            axes = figure.add_subplot(height, columns, place)
            _draw_mask(axes, mask, "Blues" if role == "actor" else "Oranges")
            title = f"{role}: {path}\n{int(mask.sum()):,} of {mask.numel():,} active"
            axes.set_title(title, fontsize=10, parse_math=False)
        first += rows[role] * columns
    return figure


def _masks(model: nn.Module) -> list[tuple[str, Tensor]]:
    """None of a dense network."""
    found = masked_weights(network_of(model) or model)
    masks = [(each.path, each.mask.flatten(1).cpu()) for each in found if each.mask.ndim > 1]
    return [] if all(mask.all() for _, mask in masks) else masks[:_MOST_MASKS]


def _draw_mask(axes: Any, mask: Tensor, colours: str) -> None:
    """A large one is drawn as the share of active weights in each block."""
    outputs, inputs = mask.shape
    size = (min(outputs, _PIXELS), min(inputs, _PIXELS))
    image = torch.nn.functional.adaptive_avg_pool2d(mask[None].float(), size)[0].numpy()
    extent = (-0.5, inputs - 0.5, outputs - 0.5, -0.5)
    axes.imshow(image, colours, aspect="auto", interpolation="nearest", vmin=0, extent=extent)
    axes.set(xlabel="input", ylabel="output")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))


def stacked_panels(width: float, height: float, count: int, **layout: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width, height), dpi=120, layout="constrained")
    panels = figure.subplots(count, squeeze=False, **layout)[:, 0]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure, panels


def binned(values: np.ndarray, weights: np.ndarray, points: int) -> np.ndarray:
    """Weighted means of neighbours, so that a long run's curve stays readable."""
    starts = np.arange(0, len(values), math.ceil(len(values) / points))
    return np.add.reduceat(values * weights, starts) / np.add.reduceat(weights, starts)
