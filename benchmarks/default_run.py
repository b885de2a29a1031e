"""Runs the default command for three seeds, and reports its wall time, memory and success.

python benchmarks/default_run.py
python benchmarks/default_run.py --busy [key=value ...]    # beside other work, on two cores

The clock covers the whole process: imports, training, evaluation, plots and MLflow. The first run
starts with no compiled kernels, as on a new machine. The runs are left under runs/.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from studies import SEEDS

TRAIN = Path(__file__).resolve().parents[1] / "train.py"


def importing() -> float:
    """The seconds until torch and torchrl are imported, without the process's exit."""
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import os, torch, torchrl; os._exit(0)"], check=True)
    return time.perf_counter() - started


def run(folder: Path, seed: int, *more: str, own_cache: bool = False) -> dict[str, float]:
    place = Path(tempfile.mkdtemp(dir=folder)) / "run"
    command = [sys.executable, TRAIN, "agent=sparse_ppo", f"seed={seed}", f"run_dir={place}", *more]
    variables = os.environ | ({"NUMBA_CACHE_DIR": str(folder / "kernels")} if own_cache else {})
    started = time.perf_counter()
    pipes: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen(command, cwd=folder, env=variables, **pipes)
    lines = [(time.perf_counter() - started, line) for line in process.stderr or ()]
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if status:
        raise SystemExit("".join(["the run failed:\n", *(line for _, line in lines)]))
    summary = json.loads((place / "summary.json").read_text())
    return {
        "seconds": seconds,
        "first progress line, s": next(at for at, line in lines if "frames" in line),
        "peak GB": usage.ru_maxrss * 1024 / 1e9,
        "frames/s, whole process": summary["frames"] / seconds,
        "frames/s, training": summary["frames_per_second"],
        "sparsity": summary["actor_sparsity"],
        "success": summary["eval_success"],
    }


def show_alone(folder: Path) -> None:
    runs = [{"importing, s": importing(), **run(folder, seed, own_cache=True)} for seed in SEEDS]
    for name in runs[0]:
        values = [each[name] for each in runs]
        print(f"{name}: {statistics.median(values):.6g}", [float(f"{v:.4g}") for v in values])


def show_busy(folder: Path, settings: list[str]) -> None:
    def speed(*more: str) -> float:
        return run(folder, SEEDS[0], *settings, *more)["frames/s, training"]

    def two_at_once(*more: str) -> float:
        with ThreadPoolExecutor() as pool:
            return min(each.result() for each in [pool.submit(speed, *more) for _ in range(2)])

    def beside_a_loop(*more: str) -> float:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
            try:
                return speed(*more)
            finally:
                other.kill()

    speed("total_frames=1e5")  # which compiles
    print(f"{'frames/s':14}{'default':>10}{'threads=1':>11}  ratio")
    cases = {"alone": speed, "two at once": two_at_once, "one core busy": beside_a_loop}
    for name, measure in cases.items():
        found, single = measure(), measure("threads=1")
        print(f"{name:14}{found:10,.0f}{single:11,.0f}{found / single:7.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--busy", nargs="*", metavar="key=value")
    settings = parser.parse_args().busy
    Path("runs").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="default-", dir="runs")).resolve()
    show_alone(folder) if settings is None else show_busy(folder, settings)


if __name__ == "__main__":
    main()
