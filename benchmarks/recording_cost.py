"""What recording costs the default run: its share of the time, and memory over ten times as long.

python benchmarks/recording_cost.py time [--pairs 3] [SETTING=VALUE ...]
python benchmarks/recording_cost.py memory [SETTING=VALUE ...]
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any

import psutil

from sparsefly.training import Run, Trainer
from sparsefly.training.experiment import build_trainer, resolve

Config = dict[str, Any]


class TimedRun(Run):
    """Tells the pictures, which are results, from the tracking and checkpoints."""

    drawing_seconds = 0.0

    def _draw(self, evaluation: Any) -> None:
        started = perf_counter()
        super()._draw(evaluation)
        self.drawing_seconds = perf_counter() - started


def new_run(trainer: Trainer, config: Config, folder: str) -> TimedRun:
    """With a new store, as for a first run, which is the dearest."""
    options = {key: config[key] for key in ("checkpoint_seconds", "keep_checkpoints")}
    uri = f"sqlite:///{folder}/mlflow.db"
    return TimedRun(trainer, Path(folder, "run"), config=config, tracking=uri, **options)


def unrecorded_seconds(config: Config) -> float:
    trainer, started = build_trainer(config), perf_counter()
    for _ in trainer.iterate(config["total_frames"]):
        pass
    trainer.evaluate()
    return perf_counter() - started


def recorded_seconds(config: Config) -> tuple[float, float, float, float]:
    """The whole without pictures; its parts between iterations and after the last; the pictures."""
    trainer = build_trainer(config)
    with tempfile.TemporaryDirectory() as folder:
        started = last = perf_counter()
        run = new_run(trainer, config, folder)
        for _ in run.iterate(config["total_frames"]):
            last = perf_counter()
        ended = perf_counter() - run.drawing_seconds
    if run.summary["mlflow_model_uri"] is None:
        raise RuntimeError("the run did not reach MLflow")
    return ended - started, last - started - trainer.seconds, ended - last, run.drawing_seconds


def measure_time(config: Config, pairs: int) -> None:
    """Whole runs are compared, since the sender also takes processor time from training."""
    unrecorded_seconds(config | {"total_frames": 1})  # compiles the kernels
    shares = []
    for _ in range(pairs):
        bare = unrecorded_seconds(config)
        whole, between, ending, drawing = recorded_seconds(config)
        shares.append(1 - bare / whole)
        print(
            f"unrecorded {bare:.1f} s, recorded {whole:.1f} s: {between:.2f} s of it between "
            f"iterations, and {ending:.2f} s to save, evaluate and send at the end. "
            f"Pictures add {drawing:.2f} s"
        )
    print(f"tracking and checkpoints: {statistics.median(shares):.1%} (median of {pairs})")


def measure_memory(config: Config) -> None:
    trainer, process = build_trainer(config), psutil.Process()
    length = due = config["total_frames"]
    print(f"{'frames':>14} {'trainer MB':>11} {'children MB':>12}")
    with tempfile.TemporaryDirectory() as folder:
        for stats in new_run(trainer, config, folder).iterate(10 * length):
            if stats.frames >= due:
                due += length
                children = sum(child.memory_info().rss for child in process.children())
                own = process.memory_info().rss
                print(f"{stats.frames:14,} {own / 1e6:11.1f} {children / 1e6:12.1f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["time", "memory"])
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("settings", nargs="*", help="as for `sparsefly train`")
    options = parser.parse_intermixed_args()
    if options.what == "time":
        measure_time(resolve(options.settings), options.pairs)
    else:
        measure_memory(resolve(options.settings))
