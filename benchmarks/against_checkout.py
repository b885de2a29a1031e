"""Training speed against another checkout, such as the last release, an iteration each in turn.

git worktree add ../release e652a40 && python benchmarks/against_checkout.py ../release A B C D E
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PACKAGES = ("agents", "collectors", "configs", "envs", "training")
PAUSE = 0.02  # lets the other process's threads stop spinning


def serve() -> None:
    """Run an iteration for each line of input, which names a workload and a number of threads."""
    import torch
    from contenders import trainer_for
    from training_speed import WORKLOADS

    latest, iterations = None, iter(())
    for line in sys.stdin:
        if line != latest:
            name, threads = (latest := line).split()
            torch.set_num_threads(int(threads))
            torch.manual_seed(0)
            iterations = trainer_for(WORKLOADS[name]).iterate(1e12)
        time.sleep(PAUSE)
        print(next(iterations).frames_per_second, flush=True)


def start(checkout: Path, site: Path) -> subprocess.Popen[str]:
    (site / "sparsefly").mkdir(parents=True)
    for name in PACKAGES:
        (site / "sparsefly" / name).symlink_to(checkout.resolve() / name)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 1}
    variables = {**os.environ, "PYTHONPATH": str(site)}
    return subprocess.Popen([sys.executable, __file__], env=variables, text=True, **pipes)


def lap(process: subprocess.Popen[str], request: str) -> float:
    print(request, file=process.stdin)
    return float(process.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("workload", nargs="+")
    parser.add_argument("--laps", type=int, default=61)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trees = {"this": Path(__file__).parents[1], "other": options.checkout}
        sides = [start(tree, Path(folder, name)) for name, tree in trees.items()]
        print("workload  threads       this      other  ratio (quartiles)")
        for name in options.workload:
            for threads in options.threads:
                turns = range(2 + options.laps)  # the first two warm up
                laps = [[lap(side, f"{name} {threads}") for side in sides] for _ in turns][2:]
                ours, theirs = map(statistics.median, zip(*laps, strict=True))
                low, ratio, high = statistics.quantiles([a / b for a, b in laps])
                speeds = f"{name:10}{threads:7}{ours:11,.0f}{theirs:11,.0f}"
                print(f"{speeds}{ratio:7.2f} ({low:.2f} to {high:.2f})", flush=True)
        for side in sides:
            side.communicate()


if __name__ == "__main__":
    main() if sys.argv[1:] else serve()
