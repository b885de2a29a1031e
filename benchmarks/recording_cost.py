"""What recording costs the default run: its share of the time, and memory over ten times as long.

python benchmarks/recording_cost.py time [SETTING=VALUE ...]
python benchmarks/recording_cost.py memory [SETTING=VALUE ...]
"""

import argparse
import tempfile
from collections.abc import Callable, Generator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any

import psutil
import torch

from sparsefly.training import Run, Trainer
from sparsefly.training.config.experiment import build_trainer, resolve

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


@contextmanager
def sender_paused() -> Generator[None]:
    senders = psutil.Process().children()
    for sender in senders:
        sender.suspend()
    try:
        yield
    finally:
        for sender in senders:
            sender.resume()


def timed(action: Callable[[], object]) -> float:
    started = perf_counter()
    action()
    return perf_counter() - started


def measure_time(config: Config) -> None:
    """An unrecorded and a recorded run take turns, an iteration each, so that drift hits both.

    MLflow's process stands still during the unrecorded turns, so any processor time that it takes
    from training counts against the recorded run.
    """
    total = config["total_frames"]
    list(build_trainer(config).iterate(3 * config["frames_per_batch"]))  # loads the kernels
    bare, trainer = build_trainer(config), build_trainer(config)
    with tempfile.TemporaryDirectory() as folder:
        started = perf_counter()
        run = new_run(trainer, config, folder)
        with_record, without = run.iterate(total), bare.iterate(total)
        unrecorded, recorded = 0.0, perf_counter() - started
        while trainer.frames < total:
            recorded += timed(with_record.__next__)
            with sender_paused():
                unrecorded += timed(without.__next__)
        with sender_paused():
            unrecorded += timed(bare.evaluate)
        ending = timed(lambda: next(with_record, None)) - run.drawing_seconds
    if run.summary["mlflow_model_uri"] is None:
        raise RuntimeError("the run did not reach MLflow")
    print(
        f"{torch.get_num_threads()} threads: unrecorded {unrecorded:.1f} s, recorded "
        f"{recorded + ending:.1f} s, of which {ending:.2f} s to save, evaluate and send at the end"
        f"\ntracking and checkpoints: {1 - unrecorded / (recorded + ending):.1%}. "
        f"Pictures add {run.drawing_seconds:.2f} s"
    )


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
    parser.add_argument("settings", nargs="*", help="as for `sparsefly train`")
    options = parser.parse_intermixed_args()
    if options.what == "time":
        measure_time(resolve(options.settings))
    else:
        measure_memory(resolve(options.settings))
