"""Runs the default command for three seeds, and reports its wall time, memory and success.

The clock covers the whole process: imports, training, evaluation, plots and MLflow. The first run
starts with no compiled kernels, as on a new machine. The runs are left under runs/.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from studies import SEEDS

TRAIN = Path(__file__).resolve().parents[1] / "train.py"


def run(folder: Path, seed: int) -> dict[str, float]:
    command = [sys.executable, str(TRAIN), "agent=sparse_ppo", f"seed={seed}", f"run_dir=run{seed}"]
    variables = {**os.environ, "NUMBA_CACHE_DIR": str(folder / "kernels")}
    started = time.perf_counter()
    pipes: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen(command, cwd=folder, env=variables, **pipes)
    lines = [(time.perf_counter() - started, line) for line in process.stderr or ()]
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if status:
        raise SystemExit("".join(["the run failed:\n", *(line for _, line in lines)]))
    summary = json.loads((folder / f"run{seed}" / "summary.json").read_text())
    return {
        "seconds": seconds,
        "first progress line, s": next(at for at, line in lines if "frames" in line),
        "peak GB": usage.ru_maxrss * 1024 / 1e9,
        "frames/s, whole process": summary["frames"] / seconds,
        "frames/s, training": summary["frames_per_second"],
        "sparsity": summary["actor_sparsity"],
        "success": summary["eval_success"],
    }


def main() -> None:
    Path("runs").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="default-", dir="runs")).resolve()
    runs = [run(folder, seed) for seed in SEEDS]
    for name in runs[0]:
        values = [each[name] for each in runs]
        print(f"{name}: {statistics.median(values):.6g}", [float(f"{v:.4g}") for v in values])


if __name__ == "__main__":
    main()
