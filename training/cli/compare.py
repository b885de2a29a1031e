"""`sparsefly compare`: runs grouped by config, and summarised over their seeds."""

import math
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from ..config.files import Flat
from ..config.unused import SPARSITY_ROUNDING, critic_sparsity
from ..config.values import choice_of, convert
from ..intervals import bootstrap, interquartile_mean, share_of_baseline
from ..runs.curves import AREAS, Curve, Curves, area, both_curves, followed_by
from ..runs.folder import json_text, read_metrics, write_atomically
from .compare_baseline import known_key, pool, scores_of
from .compare_groups import (
    TASK_KEYS,
    Group,
    Result,
    brief,
    differ,
    distinct_runs,
    finished_runs,
    group_runs,
    lines_along,
    named,
    omit,
    skip,
    spelt,
    telling_keys,
    untold_keys,
)
from .compare_plot import Point, plot_comparison, plot_lines
from .tables import csv_bytes, format_table, printable

_FEW_RUNS = 5
_SPARSITIES = ("actor_sparsity", "critic_sparsity")

CurvesOf = Callable[[Path], Curves]


class Line(NamedTuple):
    """Without --x, it has one group."""

    settings: Flat
    groups: list[Group]
    points: list[Point]


def main(options: Namespace) -> int:
    if options.plot is not None and options.plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ValueError(f"--plot needs a name that ends in .png, .pdf or .svg, not {options.plot}")
    if options.csv is not None and options.csv.suffix.lower() != ".csv":
        raise ValueError(f"--csv needs a name that ends in .csv, not {options.csv}")
    if not (results := list(finished_runs(options.folders))):
        raise ValueError("none of these runs has finished")
    metric, notes = options.metric, []
    known = dict.fromkeys([*(key for run in results for key in run.scores), *AREAS])
    convert("--metric", metric, choice_of(known))
    by_effect = bool(options.x or options.baseline)
    curves = cache(lambda folder: both_curves(read_metrics(folder), metric))
    if metric in AREAS:
        results = distinct_runs(results, by_effect, lambda run: curves(run.folder).is_evaluated)
        notes += _add_areas(results, curves, metric)
    else:
        results = distinct_runs(results, by_effect, lambda run: metric in run.scores)
    if not (groups := group_runs(results, metric, by_effect)):
        raise ValueError(f"none of these runs has {metric}")
    x = None if options.x is None else known_key("--x", options.x, groups)
    if x == "critic.sparsity":  # which is null where it follows the actor's
        groups = list(map(_with_critic_sparsity, groups))
    if options.baseline:
        groups = pool(groups, options.baseline, metric, x)
    lines = _lines(groups, x, metric)
    score = f"{metric} / baseline" if options.baseline else metric

    rows = list(_rows(lines, x))
    if options.json:
        print(json_text(rows))
    else:
        print(_table(lines, x, score), *notes, *_notes(groups), *_doubts(lines, x), sep="\n")
    for path in filter(None, (options.csv, options.plot)):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path is options.csv:
            write_atomically(path, _csv(rows, x, score))
        else:
            _plot(lines, x, metric, score, curves).savefig(path)
        if not options.json:
            print(f"Wrote {path}")
    return 0


def _alike(runs: Sequence[Result], of: CurvesOf, metric: str) -> tuple[dict[Path, Curve], str]:
    """Evaluations serve only if every run has them, as training episodes score otherwise."""
    count = sum(of(run.folder).is_evaluated for run in runs)
    kind = "evaluation" if count == len(runs) else "training"
    name = f"{followed_by(metric)} in {kind}"
    name += f"\n(only {count} of {len(runs)} runs have evaluations)" * (0 < count < len(runs))
    return {run.folder: getattr(of(run.folder), kind) for run in runs}, name


def _add_areas(runs: Sequence[Result], of: CurvesOf, metric: str) -> list[str]:
    """In place of the summaries' own, which may be under different curves. Returns notes."""
    curves, name = _alike(runs, of, metric)
    for run in runs:
        run.scores.pop(metric, None)
        if len((curve := curves[run.folder]).frames):
            run.scores[metric] = area(curve, run.scores.get("frames") or curve.frames[-1])
    notes = [f"Areas are per frame, under the curve of {' '.join(name.split())}."]
    if all(of(run.folder).is_evaluated for run in runs):
        counts = [len(curve.frames) for curve in curves.values()]
        if (most := max(counts)) > 1.5 * (least := min(counts)):
            notes.append(f"These runs have {least} to {most} evaluations, so areas compare poorly.")
    return notes


def _with_critic_sparsity(group: Group) -> Group:
    if not group.settings.keys() >= {"critic.sparsity", "sparsity", "pruning.critic"}:
        return group
    settings = group.settings | {"critic.sparsity": critic_sparsity(group.settings)}
    return group._replace(settings=settings)


def _lines(groups: list[Group], x: str | None, metric: str) -> dict[str, Line]:
    if x is None:
        found = [(group.settings, [group]) for group in groups]
    else:
        for name, index in named([group.settings for group in groups]).items():
            if x not in groups[index].settings:
                skip(name, f"it has no {x}")
        found = lines_along(x, [group for group in groups if x in group.settings])
    lines = [Line(config, on, [_point(group, x, metric) for group in on]) for config, on in found]
    return {name: lines[index] for name, index in named([line.settings for line in lines]).items()}


def _point(group: Group, x: str | None, metric: str) -> Point:
    place = x and group.settings[x]
    if not group.baselines:
        scores = scores_of(group, metric)
        return Point(place, bootstrap(scores, interquartile_mean), scores)
    tasks = []
    for own, baseline in group.baselines:
        scores = scores_of(own, metric)
        tasks.append((scores, scores if own is baseline else scores_of(baseline, metric)))
    shares = np.concatenate([scores / baseline.mean() for scores, baseline in tasks])
    return Point(place, share_of_baseline(tasks), shares)


def _each(lines: dict[str, Line]) -> Iterator[tuple[str, Group, Point]]:
    for name, line in lines.items():
        yield from ((name, *pair) for pair in zip(line.groups, line.points, strict=True))


def _sparsity(group: Group, key: str) -> float:
    """As counted at the end, which a config's own `sparsity` need not be."""
    return float(np.mean([run.scores.get(key, math.nan) for run in group.runs]))


def _rows(lines: dict[str, Line], x: str | None) -> Iterator[dict[str, Any]]:
    for name, group, point in _each(lines):
        row = {"config": name} | ({"x": point.x} if x else {})
        row |= {"runs": [str(run.folder) for run in group.runs]}
        if group.baselines:
            row["baseline"] = [str(run.folder) for _, base in group.baselines for run in base.runs]
        yield row | point.estimate._asdict() | {key: _sparsity(group, key) for key in _SPARSITIES}


def _table(lines: dict[str, Line], x: str | None, score: str) -> str:
    rows = [["config", str(x), "runs", score, "final sparsity"]]
    places = [point.x for *_, point in _each(lines)]
    for name, group, point in _each(lines):
        actor, critic = (_sparsity(group, key) for key in _SPARSITIES)
        sparsity = f"{actor:.2f}" + f" (critic {critic:.2f})" * (critic > 0)
        figures = [str(len(group.runs)), f"{point.estimate:.4g}", sparsity]
        rows.append(
            [name, str(brief(point.x, places) if type(point.x) is float else point.x), *figures]
        )
    return format_table(rows if x else [[name, *rest] for name, _, *rest in rows])


def _csv(rows: list[dict[str, Any]], x: str | None, score: str) -> bytes:
    def cell(value: Any) -> str | float | None:
        if type(value) in (int, float):
            return value if math.isfinite(value) else None
        return None if value is None else str(value)

    titles = {"config": "config", "x": x, "runs": "runs", "value": score, "low": "low"}
    titles = omit(titles | {key: key for key in ("high", *_SPARSITIES)}, [] if x else ["x"])
    counted = [row | {"runs": len(row["runs"])} for row in rows]
    return csv_bytes([titles.values(), *([cell(row[key]) for key in titles] for row in counted)])


def _notes(groups: list[Group]) -> Iterator[str]:
    pooled = [[own for own, _ in group.baselines] for group in groups]
    if not (tasks := len(pooled[0])):
        yield "Interquartile means, with 95% bootstrap intervals."
    else:
        yield (
            f"Interquartile means of each run's share of its baseline's mean, over {tasks} "
            f"task{'s' * (tasks > 1)}, with 95% stratified bootstrap intervals."
        )
    keys = [key for on in pooled for own in on for key in differ(own.effective, on[0].effective)]
    if keys:
        yield printable(f"The tasks differ in {', '.join(dict.fromkeys(keys))}.")
    if any(len({len(own.runs) for own in parts}) > 1 for parts in pooled):
        yield "Some tasks have more runs than others, and so count for more."
    strata = [*groups, *(each for group in groups for pair in group.baselines for each in pair)]
    if min(len(group.runs) for group in strata) < _FEW_RUNS:
        yield f"With fewer than {_FEW_RUNS} runs, an interval is too narrow."


def _doubts(lines: dict[str, Line], x: str | None) -> Iterator[str]:
    """What the names and `x` leave out, or misstate."""
    told = telling_keys([line.settings for line in lines.values()])
    if keys := untold_keys([group for _, group, _ in _each(lines)], [*told, x]):
        yield printable(f"These rows also differ in {', '.join(keys)}.")
    if x == "sparsity" and any(
        abs(_sparsity(group, "actor_sparsity") - point.x) > SPARSITY_ROUNDING
        for _, group, point in _each(lines)
    ):
        yield "Some runs did not end at the sparsity that they were set to."


def _plot(lines: dict[str, Line], x: str | None, metric: str, score: str, of: CurvesOf) -> Figure:
    is_share = score != metric
    if x is None:
        points = {name: line.points[0] for name, line in lines.items()}
        if is_share:  # the curves of different tasks have no common scale
            return plot_comparison(points, score, {}, "")
        runs = {name: line.groups[0].runs for name, line in lines.items()}
        found, followed = _alike([*chain(*runs.values())], of, metric)
        curves = {name: [found[run.folder] for run in each] for name, each in runs.items()}
        return plot_comparison(points, score, curves, followed)
    tasks, panels = defaultdict(list), {}
    for line in lines.values():
        tasks[spelt({k: line.settings[k] for k in TASK_KEYS if k in line.settings})].append(line)
    for task, own in tasks.items():
        names = named([omit(line.settings, TASK_KEYS) for line in own])
        panels[task] = {name: own[index].points for name, index in names.items()}
    return plot_lines(panels, x, score, is_share)
