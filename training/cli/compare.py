"""`sparsefly compare`: runs grouped by config, and summarised over their seeds."""

import json
import os
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..config.files import Flat, flatten, is_incidental
from ..config.values import did_you_mean
from ..runs.folder import RECORD, SUMMARY, read_config, read_json, read_metrics
from .compare_plot import Curve, plot_comparison
from .intervals import bootstrap, interquartile_mean
from .tables import format_table

_FEW_RUNS = 5
_NAMING_KEYS = ("env.name", "env.id", "agent.name", "sparsity")


class Result(NamedTuple):
    folder: Path
    settings: Flat
    seed: Any
    summary: dict[str, Any]


def main(options: Namespace) -> int:
    if options.plot is not None and options.plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ValueError(f"--plot needs a name that ends in .png, .pdf or .svg, not {options.plot}")
    metric = options.metric
    groups = group_by_config(_with_metric(list(_finished(options.folders)), metric))
    scores = {name: np.array([r.summary[metric] for r in runs]) for name, runs in groups.items()}
    estimates = {name: bootstrap(each, interquartile_mean) for name, each in scores.items()}
    if options.json:
        rows = [
            {"config": name, "runs": [str(run.folder) for run in runs], **estimates[name]._asdict()}
            for name, runs in groups.items()
        ]
        print(json.dumps(rows, indent=2))
    else:
        rows = [[name, str(len(groups[name])), f"{each:.4g}"] for name, each in estimates.items()]
        print(format_table([["config", "runs", metric], *rows]))
        print("Interquartile means, with 95% bootstrap intervals.")
        if min(map(len, groups.values())) < _FEW_RUNS:
            print(f"With fewer than {_FEW_RUNS} runs, an interval is too narrow.")
    if options.plot is not None:
        followed = "success" if metric == "eval_success" else "episode_return"
        curves = {name: [_curve(run, followed) for run in runs] for name, runs in groups.items()}
        path = options.plot
        path.parent.mkdir(parents=True, exist_ok=True)
        plot_comparison(scores, estimates, metric, curves, followed).savefig(path)
        if not options.json:
            print(f"Wrote {path}")
    return 0


def group_by_config(results: Sequence[Result]) -> dict[str, list[Result]]:
    """Each group is named by as few settings as tell it from the others."""
    groups: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        twins = groups[repr(sorted(result.settings.items()))]
        if result.seed is not None and any(twin.seed == result.seed for twin in twins):
            _skip(result.folder, f"another run has the same settings and seed {result.seed}")
        else:
            twins.append(result)
    configs = [runs[0].settings for runs in groups.values()]
    keys = list(dict.fromkeys([*_NAMING_KEYS, *(key for config in configs for key in config)]))

    def count(chosen: list[str]) -> int:
        return len({repr([(k in c, c.get(k)) for k in chosen]) for c in configs})

    named: list[str] = []
    for key in keys:
        if count([*named, key]) > count(named):
            named.append(key)
    labels = [
        " ".join(
            f"{k.removesuffix('.name')}={config[k]}" for k in named or _NAMING_KEYS if k in config
        )
        for config in configs
    ]
    return {
        f"{label} #{index}" if labels.count(label) > 1 else label or "(no settings)": runs
        for index, (label, runs) in enumerate(zip(labels, groups.values(), strict=True))
    }


def _finished(folders: Sequence[Path]) -> Iterator[Result]:
    found = {run.resolve(): run for folder in folders for run in _runs_in(folder)}
    for folder in found.values():
        try:
            config, summary = flatten(read_config(folder)), read_json(folder / SUMMARY)
        except (ValueError, OSError) as error:
            _skip(folder, str(error))
            continue
        if (status := summary.get("status", "unfinished")) != "finished":
            _skip(folder, f"its status is {status}")
            continue
        settings = {k: v for k, v in config.items() if k != "seed" and not is_incidental(k)}
        yield Result(folder, settings, config.get("seed"), summary)


def _runs_in(folder: Path) -> list[Path]:
    runs = sorted(Path(place) for place, _, names in os.walk(folder) if RECORD in names)
    if not runs:
        raise FileNotFoundError(f"{folder} holds no run")
    return runs


def _with_metric(results: list[Result], metric: str) -> list[Result]:
    if not results:
        raise ValueError("none of these runs has finished")
    numbers = [[k for k, v in run.summary.items() if type(v) in (int, float)] for run in results]
    if metric not in (valid := dict.fromkeys(key for keys in numbers for key in keys)):
        hint = did_you_mean(metric, valid)
        raise ValueError(f"no run has a {metric!r}: choose from {', '.join(valid)}{hint}")
    kept = []
    for result, keys in zip(results, numbers, strict=True):
        if metric in keys:
            kept.append(result)
        else:
            _skip(result.folder, f"it has no {metric}")
    return kept


def _curve(result: Result, name: str) -> Curve:
    rows = [row for row in read_metrics(result.folder) if row.get(name) is not None]
    return Curve(*(np.array([row[key] for row in rows]) for key in ("frames", name, "episodes")))


def _skip(folder: Path, reason: str) -> None:
    print(f"Skipped {folder}: {reason}", file=sys.stderr)
