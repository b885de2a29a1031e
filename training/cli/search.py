"""`sparsefly search`: Optuna proposes settings, and each trial is an ordinary run."""

import math
import shlex
import sys
import traceback
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from typing import Any, cast

import numpy as np

if find_spec("optuna") is None:
    raise ImportError("search needs Optuna: pip install 'sparsefly[search]'")

from optuna import Trial
from optuna.trial import FrozenTrial, TrialState

from ...envs.registry import TASKS
from ..config.experiment import build_trainer
from ..config.resolve import Config
from ..runs.curves import AREAS, followed_by, learning_curve
from ..runs.folder import (
    CHECKPOINTS,
    RECORD,
    SUMMARY,
    config_text,
    read_json,
    read_metrics,
    saved_nothing,
    write_atomically,
)
from ..tracking.tracker import Tracker, resolve_uri
from ..trainer import Stats
from .failures import FAILED, INTERRUPTED, report
from .search_space import Space
from .search_study import BEST, REPORTS, Study
from .sweep import launch, split_launcher
from .tables import format_table, printable
from .train import chosen_folder, recorded, train_one

_MOST_DEATHS, _LISTED = 3, 5


def main(options: Namespace) -> int:
    if options.trials < 1 or options.jobs < 1:
        raise ValueError("--trials and --jobs must be at least 1")
    overrides, launcher = split_launcher(options.overrides)
    if any(each.lstrip("+").startswith("resume=") for each in overrides):
        raise ValueError("to resume a search, give its command again with its folder as run_dir")
    if options.jobs > 1 and not any("hydra/launcher=" in each for each in launcher):
        launcher = ["hydra/launcher=joblib", f"hydra.launcher.n_jobs={options.jobs}", *launcher]
    space = Space(overrides)
    configs = [job.config for job in space.probes.values()]
    if len({config["run_dir"] for config in configs}) > 1:
        raise ValueError("a search has one run_dir, in which each trial gets a folder")
    if options.metric not in AREAS and configs[0]["eval_episodes"] == 0:
        raise ValueError(f"with eval_episodes=0, a trial has no {options.metric}")
    if not any(each.endswith("=submitit_slurm") for each in launcher):  # its nodes are not this one
        _check_one_builds(configs)
    with chosen_folder(configs[0]["run_dir"], "search") as folder:
        study = Study(folder, space, options.metric, options.pruner, configs[0]["seed"])
        tracking = configs[0]["tracking"]
        if uri := resolve_uri(tracking["enabled"] and (tracking["uri"] or True), folder):
            Tracker(uri, folder, tracking["experiment"]).close()  # or it would fail every trial
        study.begin()
        work = partial(_work, study, options.trials, options.traceback, dict(TASKS))
        try:
            statuses = launch([work] * options.jobs, folder, launcher)
        finally:
            best = _write_best(study)
            print(_last_lines(study, options.trials), flush=True)
    return max(statuses) or (0 if best else FAILED)


def _check_one_builds(configs: list[Config]) -> None:
    """Some faults, such as an unknown env.id, show only now, and would fail every trial."""
    errors = []
    for config in configs:
        try:
            trainer = build_trainer(config)
        except Exception as error:
            errors.append(error)
        else:
            with closing(cast(Any, trainer.env)), closing(trainer._collector):
                return
    raise errors[0]


def _work(study: Study, budget: int, shows_traceback: bool, tasks: dict[str, Any]) -> int:
    """One of the jobs, which takes trials until none is left."""
    TASKS.update(tasks)  # a launcher's process has not run the script that registered them
    while True:
        with study.next_trial(budget) as trial:
            if trial is None:
                return 0
            print(f"[trial {trial.number}] {_shown(trial.params)}", file=sys.stderr)
            try:
                if _train(study, trial) == INTERRUPTED:
                    return INTERRUPTED
            except Exception as error:
                if _is_the_machines(error):
                    raise  # the trial stays unfinished, to be resumed
                if shows_traceback:
                    traceback.print_exception(error)
                _fail(trial, f"{type(error).__name__}: {error}")
            else:
                try:
                    _score(study, trial)
                except ValueError as error:  # which Hydra would announce in its own words
                    return report(error, shows_traceback)
        _write_best(study)


def _train(study: Study, trial: Trial) -> int:
    folder, (config, notices) = study.trial_folder(trial.number), study.space.job(trial.params)
    config["run_dir"] = str(folder)
    tags = {"sweep": study.folder.resolve().name, "trial": str(trial.number)}
    config["tracking"]["tags"] = tags | config["tracking"].get("tags", {})
    if (folder / RECORD).exists() and not saved_nothing(folder):
        config["resume"] = str(folder)
    # A trial that takes its process down would be the first to be resumed, for ever.
    if not (folder / SUMMARY).exists():
        latest = max((path.name for path in folder.glob(f"{CHECKPOINTS}/[0-9]*")), default="")
        starts = trial.user_attrs.get("starts", [])
        if starts.count(latest) >= _MOST_DEATHS:
            raise ChildProcessError(f"its process died {_MOST_DEATHS} times without progress")
        trial.set_user_attr("starts", [*starts, latest])
    watch = partial(_until_pruned, study, trial, config)
    return train_one(config, notices, f"trial {trial.number}", watch)


def _until_pruned(
    study: Study, trial: Trial, config: Config, iterations: Iterator[Stats]
) -> Iterator[Stats]:
    """Reports the mean of each tenth of the learning curve to the pruner."""
    total, folder = config["total_frames"], study.trial_folder(trial.number)
    reached = reported = _frozen(trial).last_step or 0
    for stats in iterations:
        yield stats
        if not reached < (step := stats.frames * REPORTS // total) < REPORTS:
            continue
        rows = [row for row in read_metrics(folder) if row["frames"] * REPORTS // total >= reported]
        reached, rows = step, rows[1:] if reported else rows  # the first made the last report
        curve = learning_curve(rows, followed_by(study.metric), bool(config["eval_every"]))
        if len(curve.frames):
            trial.report(float(np.average(curve.values, weights=curve.weights)), reported := step)
            if trial.should_prune():
                trial.study.tell(trial, state=TrialState.PRUNED)
                print(f"[trial {trial.number}] Pruned, as it is below the median", file=sys.stderr)
                return


def _score(study: Study, trial: Trial) -> None:
    if _frozen(trial).state.is_finished():
        return
    summary = read_json(study.trial_folder(trial.number) / SUMMARY)
    score, followed = summary.get(study.metric), followed_by(study.metric)
    if score is not None and math.isfinite(score):
        trial.study.tell(trial, score)
        return
    _fail(trial, f"it has no {study.metric}")
    if followed == "success" and summary["eval_episodes"] and summary["eval_success"] is None:
        raise ValueError("this task reports no success: start a search with another --metric")


def _fail(trial: Trial, reason: str) -> None:
    print(f"[trial {trial.number}] Failed: {reason}", file=sys.stderr)
    if not _frozen(trial).state.is_finished():
        trial.set_user_attr("error", reason)
        trial.study.tell(trial, state=TrialState.FAIL)


def _is_the_machines(error: Exception) -> bool:
    """A full disk or a lost server says nothing of the settings. An env's errors have notes."""
    is_of_settings = isinstance(error, FileNotFoundError | ChildProcessError | TimeoutError)
    return isinstance(error, OSError) and not is_of_settings and not hasattr(error, "__notes__")


def _frozen(trial: Trial) -> FrozenTrial:
    return trial.study.get_trials(deepcopy=False)[trial.number]


def _ranked(trials: list[FrozenTrial]) -> list[FrozenTrial]:
    complete = (trial for trial in trials if trial.state == TrialState.COMPLETE)
    return sorted(complete, key=lambda trial: trial.values, reverse=True)


def _write_best(study: Study) -> bool:
    with study.locked():
        for best in _ranked(study.trials())[:1]:
            heading = f"# Trial {best.number}: {study.metric} {best.value:.6g}\n"
            text = config_text(recorded(study.space.job(best.params).config))
            write_atomically(study.folder / BEST, (heading + text).encode())
            return True
    return False


def _last_lines(study: Study, budget: int) -> str:
    trials = study.trials()
    ranked, counts = _ranked(trials), Counter(trial.state.name for trial in trials)
    words = {"COMPLETE": "finished", "PRUNED": "pruned", "FAIL": "failed", "RUNNING": "unfinished"}
    lines = ["Trials: " + ", ".join(f"{counts[state]} {word}" for state, word in words.items())]
    rows = []
    if ranked:
        names = list(study.space.ranges)
        table = [
            [str(each.number), f"{each.value:.4g}", *(_brief(each.params[name]) for name in names)]
            for each in ranked[:_LISTED]
        ]
        lines.append(
            format_table([["", *row] for row in (["trial", study.metric, *names], *table)])
        )
        command = shlex.join(["sparsefly", "train", f"config={study.folder / BEST}"])
        rows.append(["To train the best", command])
    for failed in [trial for trial in trials if trial.state == TrialState.FAIL][-1:]:
        rows.append(["Last failure", f"trial {failed.number}, {failed.user_attrs.get('error')}"])
    has_only_failed = 0 < counts["FAIL"] == len(trials)
    if counts["RUNNING"] or (len(trials) < budget and not has_only_failed):
        rows.append(
            ["To go on", f"the same command, with {shlex.quote(f'run_dir={study.folder}')}"]
        )
    return "\n".join([*lines, format_table([["", *row] for row in rows])]).rstrip()


def _shown(point: dict[str, Any]) -> str:
    return printable(" ".join(f"{name}={_brief(value)}" for name, value in point.items()))


def _brief(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
