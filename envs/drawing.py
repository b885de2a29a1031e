"""Pictures of flights. Matplotlib is imported on first use, and pyplot never."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from .task import Axes, Flight, Task

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUCCESS, _FAILURE, _INK = "#1f6fb2", "#c8372d", "#30343b"


def plot_flights(task: Task, flights: list[Flight]) -> "Figure":
    """Finished episodes in one figure, with successes and failures told apart."""
    if not flights:
        raise ValueError("there are no flights to plot")
    figure, axes = _figure((9.0, 4.4), dpi=150)
    task.draw(axes, flights)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1.0), ncols=4, frameon=False)
    return figure


def render_frame(task: Task, flight: Flight) -> np.ndarray:
    """An episode so far, as a `[352, 640, 3]` array of bytes."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    figure, axes = _figure((8.0, 4.4), dpi=80)
    task.draw(axes, [flight])
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()


def draw_paths(
    axes: Axes, flights: list[Flight], points: Callable[..., np.ndarray], success: str, failure: str
) -> None:
    """One line a flight, through `points(states)`. The last two arguments label the outcomes."""
    opacity = float(np.clip(3.0 / np.sqrt(len(flights)), 0.25, 0.9))
    outcomes = (True, _SUCCESS, success, "."), (False, _FAILURE, failure, "x")
    for outcome, colour, label, end in outcomes:
        paths = [points(flight.states) for flight in flights if flight.success == outcome]
        if not paths:
            continue
        if len(flights) == 1 and not outcome:  # it may be unfinished
            colour, label, end = _INK, "flight", "."
        for path in paths:
            axes.plot(*path.T, color=colour, linewidth=1.0, alpha=opacity)
        starts, ends = (np.array([path[i] for path in paths]).T for i in (0, -1))
        axes.plot(*starts, "o", markersize=4, color=colour, markerfacecolor="white")
        axes.plot(*ends, end, markersize=6, color=colour)
        axes.plot([], [], color=colour, label=f"{label} ({len(paths)})")


def mark_goal(axes: Axes, radius: float, label: str) -> None:
    """Ring the origin."""
    from matplotlib.patches import Circle

    axes.add_patch(Circle((0.0, 0.0), radius, facecolor="white", edgecolor=_INK, zorder=3))
    axes.plot(0.0, 0.0, "*", markersize=9, color=_INK, zorder=4, label=label)


def _figure(size: tuple[float, float], dpi: int) -> tuple["Figure", Axes]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=size, dpi=dpi, layout="constrained")
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes
