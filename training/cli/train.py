"""`sparsefly train`: one run, or one for each job of a sweep."""

import re
import shlex
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

from ...envs.registry import TASKS
from ..config.experiment import build_trainer, unused_on, without
from ..config.files import flatten, user_path
from ..config.resolve import Config, Job, resolve_jobs
from ..config.trust import note_own
from ..runs.folder import CURVE, FLIGHTS, MASKS, POLICY, RECORD, config_text
from ..runs.run import Run
from ..tracking.tracker import without_passwords
from .failures import FAILED, INTERRUPTED, report
from .progress import log_above_bar, prefix, show_progress
from .sweep import expand, launch, split_launcher
from .tables import format_table


def main(options: Namespace) -> int:
    overrides, launcher = split_launcher(options.overrides)
    if options.cfg and "job" in overrides:  # Hydra's own flag is written --cfg job
        overrides.remove("job")
    if options.config_name is not None:
        overrides.insert(0, f"config={Path(options.config_dir or '', options.config_name)}")
    elif options.config_dir is not None:
        raise ValueError("--config-dir needs --config-name. Or give the file as config=FILE")
    if launcher and not options.multirun:
        raise ValueError(f"{launcher[0]} applies only to a sweep: add -m")

    lines = expand(overrides) if options.multirun else {"": overrides}
    jobs = dict(zip(lines, resolve_jobs(list(lines.values())), strict=True))
    if options.cfg:
        print("---\n".join(config_text(recorded(job.config)) for job in jobs.values()), end="")
        return 0
    if options.multirun:
        return _sweep(jobs, launcher, options.traceback)
    return train_one(*jobs[""])


def train_one(
    config: Config,
    notices: list[str],
    label: str | None = None,
    watch: Callable[[Iterator[Any]], Iterator[Any]] | None = None,
) -> int:
    """`watch` passes on the iterations, and may end the run early. Its owner says how to go on."""
    with log_above_bar(label):
        trainer, tracking, total = build_trainer(config), config["tracking"], config["total_frames"]
        task = config["env"].get("id") or config["env"].get("factory") or config["env"]["name"]
        name = f"{config['agent']['name']}-{task}"
        with closing(cast(Any, trainer.env)), chosen_folder(config["run_dir"], name) as folder:
            run = Run(
                trainer,
                folder,
                config=recorded(config),
                tracking=tracking["enabled"] and (tracking["uri"] or True),
                experiment=tracking["experiment"],
                tags=tracking.get("tags"),
                resume=config["resume"] is not None,
                checkpoint_seconds=config["checkpoint_seconds"],
                keep_checkpoints=config["keep_checkpoints"],
                eval_episodes=config["eval_episodes"],
                eval_every=config["eval_every"],
            )
            run._notices += [*notices, *unused_on(trainer.env, trainer.agent, config)]
            if config["resume"] is None:
                note_own(flatten(config), folder)
            try:
                with run:
                    iterations = (watch or iter)(run.iterate(total))
                    show_progress(iterations, trainer.frames, total, label)
            finally:
                if run.summary:
                    print(prefix(label) + _last_lines(run, folder, watch is None), flush=True)
    # A launcher's handler for SIGTERM may raise nothing.
    return INTERRUPTED if run.summary["status"] == "killed" else 0


def recorded(config: Config) -> Config:
    """What is saved. Given back as `config=`, it starts a new run."""
    uri = config["tracking"]["uri"]
    tracking = config["tracking"] | {"uri": uri and without_passwords(uri)}
    return without(config, "resume", "run_dir") | {"tracking": tracking}


def _last_lines(run: Run, folder: Path, advises: bool) -> str:
    summary = run.summary
    verb = {"finished": "Finished", "failed": "Failed"}.get(summary["status"], "Stopped")
    heading = "after {frames:,} frames in {seconds:.1f} s ({frames_per_second:,.0f} frames/s)"
    rows = []
    if summary["eval_return"] is not None:
        score = f"return {summary['eval_return']:.4g}"
        if summary["eval_success"] is not None:
            score += f", success {summary['eval_success']:.1%}"
        rows.append(["Evaluation", f"{score}, over {summary['eval_episodes']} episodes"])
    for role in ("actor", "critic"):
        weights = f"{summary[f'{role}_active_weights']:,} active weights"
        rows.append([role.title(), f"sparsity {summary[f'{role}_sparsity']:.2f}, {weights}"])
    names = [name for name in (POLICY, CURVE, FLIGHTS, MASKS) if (run.path / name).exists()]
    rows.append(["Files", f"{folder}: {', '.join(names)}"])
    if (uri := run.tracking_uri) is not None:
        is_served = uri.startswith(("http", "databricks", "arn:"))
        command = shlex.join(["mlflow", "ui", "--backend-store-uri", uri])
        rows.append(["MLflow", uri if is_served else command])
    if advises and summary["status"] != "finished":
        rows.append(["To go on", shlex.join(["sparsefly", "train", f"resume={folder}"])])
    return f"{verb} {heading.format_map(summary)}\n{format_table([['', *row] for row in rows])}"


def _sweep(resolved: dict[str, Job], launcher: list[str], traceback: bool) -> int:
    configs = {label: job.config for label, job in resolved.items()}
    named = [config["run_dir"] for config in configs.values()]
    is_shared = len(set(named)) == 1 and not any(config["resume"] for config in configs.values())
    if not is_shared and (twice := [name for name, n in Counter(named).items() if n > 1]):
        raise ValueError(f"several jobs would write to {twice[0]}: give the sweep one run_dir")
    with chosen_folder(named[0] if is_shared else None, "sweep") as folder:
        # Hydra's own file is all that a sweep leaves if none of its jobs could start.
        if folder.exists() and any(each.name != "multirun.yaml" for each in folder.iterdir()):
            raise FileExistsError(f"{folder} holds other files: choose a new or empty run_dir")
        jobs = []
        for label, config in configs.items():
            if is_shared:
                config["run_dir"] = str(folder / _file_name(label))
            if config["resume"] is None:
                config["tracking"].setdefault("tags", {}).setdefault("sweep", folder.resolve().name)
            is_new = not (user_path(config["run_dir"]) / RECORD).exists()
            jobs.append(partial(_job, resolved[label], label, traceback, dict(TASKS), is_new))
        statuses = launch(jobs, folder, launcher)
    failed = [label for label, status in zip(configs, statuses, strict=True) if status]
    print(f"{len(jobs) - len(failed)} of {len(jobs)} jobs finished")
    rows = [["", "Failed", label] for label in failed]
    places = [str(folder)] if is_shared else named
    print(format_table([*rows, ["", "To compare", shlex.join(["sparsefly", "compare", *places])]]))
    return FAILED if failed else 0


def _job(job: Job, label: str, traceback: bool, tasks: dict[str, Any], is_new: bool) -> int:
    """One job's bad setting or fault does not stop the others."""
    config, notices = job
    TASKS.update(tasks)  # a launcher's process has not run the script that registered them
    if is_new and (user_path(config["run_dir"]) / RECORD).exists():  # it has been requeued
        config = config | {"resume": config["run_dir"]}
    try:
        return train_one(config, notices, label)
    except Exception as error:
        return report(error, traceback)


@contextmanager
def chosen_folder(run_dir: str | None, name: str) -> Iterator[Path]:
    """`run_dir`, or else a new folder, which stays only if something is written to it."""
    if run_dir is not None:
        yield user_path(run_dir)
        return
    folder = _new_folder(f"{_file_name(name)}-{time.strftime('%Y%m%d-%H%M%S')}")
    try:
        yield folder
    finally:
        with suppress(OSError):
            folder.rmdir()


def _new_folder(stem: str, number: int = 1) -> Path:
    """It is made at once, so that runs which start in the same second get one each."""
    Path("runs").mkdir(exist_ok=True)
    folder = Path("runs", stem if number == 1 else f"{stem}-{number}")
    with suppress(FileExistsError):
        folder.mkdir()
        return folder
    return _new_folder(stem, number + 1)


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.]+", "-", text)[:60].strip("-.")
