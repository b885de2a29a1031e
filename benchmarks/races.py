"""Training speed against another process, a lap each in turn, with start-up and compiling left out.

python benchmarks/races.py F C G --rejax ../rejax/bin/python  # see rejax_peer.py; add --curves
python benchmarks/races.py E memory --checkout ../release     # a worktree of e652a40
python benchmarks/races.py C G E --threads 2 --against-threads 1
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path
from typing import Any

from workloads import WORKLOADS, multiply_adds

PACKAGES = ("agents", "collectors", "configs", "envs", "training")
HERE = Path(__file__).parent
PAUSE = 0.02  # lets the other process's threads stop spinning
SETTLING = 0.7  # seconds
FRAMES_A_LAP = 32_768  # at least, so that Rejax's one call covers many small iterations
SEEDS = (50, 51, 52)


def serve() -> None:
    """Run a lap for each line of input, and print its seconds or the score after it."""
    import torch
    from contenders import sampled_return, trainer_for
    from workloads import Workload

    latest = None
    for line in sys.stdin:
        request = json.loads(line)
        if line != latest:
            torch.set_num_threads(request["threads"])
            torch.manual_seed(request["seed"])
            trainer = trainer_for(load := Workload(**request["load"]), seed=request["seed"])
            iterations = trainer.iterate(1e12)
        # The other side's lap has looked like a busy core, for which this one gave up a thread.
        settled = time.perf_counter() + SETTLING * (request["threads"] > 1 and not request["score"])
        while time.perf_counter() < settled:
            next(iterations)
        latest, started = line, time.perf_counter()
        for _ in range(request["iterations"]):
            next(iterations)
        seconds = time.perf_counter() - started
        result = sampled_return(trainer.agent.actor, load) if request["score"] else seconds
        print(result, flush=True)


class Side:
    def __init__(self, command: list[Any], threads: int, **variables: str) -> None:
        """It gets one core for each thread, which is how JAX is held to one."""
        cores = sorted(os.sched_getaffinity(0))[:threads]
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 1}
        self._threads, self._process = threads, subprocess.Popen(
            command,
            env=os.environ | variables,
            text=True,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
            **pipes,
        )  # fmt: skip

    @classmethod
    def of_checkout(cls, checkout: Path, threads: int, folder: str) -> "Side":
        (package := Path(tempfile.mkdtemp(dir=folder), "sparsefly")).mkdir()
        for name in PACKAGES:
            (package / name).symlink_to(checkout.resolve() / name)
        return cls([sys.executable, __file__], threads, PYTHONPATH=str(package.parent))

    def lap(self, name: str, iterations: int, seed: int = 0, score: bool = False) -> float:
        request = {"load": WORKLOADS[name]._asdict(), "iterations": iterations, "seed": seed}
        time.sleep(PAUSE)
        line = json.dumps(request | {"threads": self._threads, "score": score})
        print(line, file=self._process.stdin)
        return float(self._process.stdout.readline())

    def close(self) -> None:
        self._process.communicate()


def peak() -> float:
    """Multiply-adds a second on one core, in the fastest of many products that fit the cache."""
    from sparsefly.agents.backends.cpu.chain import zeros
    from sparsefly.agents.backends.cpu.gemm import FROM_ZERO, gemm

    rows, arrays = 1200, [zeros(1200, 64) for _ in range(3)]
    a, b, out = (each.ctypes.data for each in arrays)
    product = partial(gemm, rows, 64, 64, out, FROM_ZERO, a, 64, 1, b, 64, out, 64)
    return rows * 64 * 64 / min(timeit.repeat(product, number=1, repeat=20_000))


def show_speed(sides: list[Side], name: str, laps: int, limit: float) -> None:
    load = WORKLOADS[name]
    iterations = -(-FRAMES_A_LAP // load.frames) if load.algorithm == "ppo" else 1
    times = [[side.lap(name, iterations) for side in sides] for _ in range(3 + laps)][3:]
    ours, theirs = (
        iterations * load.frames / statistics.median(t) for t in zip(*times, strict=True)
    )
    low, ratio, high = statistics.quantiles([b / a for a, b in times])
    work = f"{multiply_adds(load) * ours / limit:9.0%}" if load.algorithm.endswith("ppo") else ""
    print(f"{name:8}{ours:11,.0f}{theirs:11,.0f}{ratio:7.2f} ({low:.2f} to {high:.2f}){work}")


def show_curves(sides: list[Side], name: str) -> None:
    """The return of sampled actions after each of six equal spans of gradient steps."""
    load = WORKLOADS[name]
    iterations = 96 // (load.epochs * load.frames // load.minibatch)
    print(f"{name}: every {iterations * load.frames:,} frames, the mean of seeds {SEEDS}")
    for label, side in zip(("this", "other"), sides, strict=True):
        curves = [[side.lap(name, iterations, seed, True) for _ in range(6)] for seed in SEEDS]
        print(f"{label:8}", *(f"{statistics.mean(c):5.0f}" for c in zip(*curves, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="+", choices=list(WORKLOADS))
    parser.add_argument("--laps", type=int, default=31)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--curves", action="store_true", help="compare learning, and not speed")
    other = parser.add_mutually_exclusive_group(required=True)
    other.add_argument("--rejax", type=Path, metavar="PYTHON")
    other.add_argument("--checkout", type=Path)
    other.add_argument("--against-threads", type=int)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sides = [Side.of_checkout(HERE.parent, options.threads, folder)]
        if options.rejax:
            sides.append(Side([options.rejax, HERE / "rejax_peer.py"], options.threads))
        else:
            threads = options.against_threads or options.threads
            sides.append(Side.of_checkout(options.checkout or HERE.parent, threads, folder))
        if options.curves:
            for name in options.workload:
                show_curves(sides, name)
        else:
            limit = options.threads * peak()
            print(
                f"frames/s       this      other  ratio (quartiles)  of {2e-9 * limit:.0f} GFLOP/s"
            )
            for name in options.workload:
                show_speed(sides, name, options.laps, limit)
        for side in sides:
            side.close()


if __name__ == "__main__":
    main() if sys.argv[1:] else serve()
