"""Frames a second in training, with the contenders taking turns and start-up left out.

python benchmarks/training_speed.py plume wide      # needs nothing more
python benchmarks/training_speed.py A B C D E       # needs the peers and mujoco extras
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from contenders import Iteration, Workload, sparsefly, stable_baselines, stock_torchrl

WORKLOADS = {
    "plume": Workload("plume", 16, 512, 2048, 2),
    "wide": Workload("plume", 256, 32, 2048, 2, width=1024, sparsity=0.95),
    "A": Workload("HalfCheetah-v5", 1, 2048, 64, 10),
    "B": Workload("HalfCheetah-v5", 16, 128, 512, 10),
    "C": Workload("CartPole-v1", 64, 64, 1024, 4),
    "D": Workload("HalfCheetah-v5", 16, 128, 128, 10, "trpo"),
    "E": Workload("CartPole-v1", 64, 64, 1024, 4, "lstm_ppo"),
}


def dense(load: Workload) -> Iteration:
    return sparsefly(load._replace(sparsity=0.0))


def contenders(load: Workload) -> list[Callable[[Workload], Iteration]]:
    if load.sparsity:
        return [sparsefly, dense]
    peers = [] if load.env == "plume" else [stable_baselines]
    return [sparsefly, *peers, *([stock_torchrl] if load.algorithm == "ppo" else [])]


def race(load: Workload, rounds: int) -> str:
    torch.manual_seed(0)
    runs = {build.__name__: build(load) for build in contenders(load)}
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, iteration in runs.items():
            started = time.perf_counter()
            iteration()
            seconds[name].append(time.perf_counter() - started)
    rates = {n: load.envs * load.steps / statistics.median(s[1:]) for n, s in seconds.items()}
    ours = rates.pop("sparsefly")
    others = (f"{name} {rate:,.0f} ({ours / rate:.1f}x)" for name, rate in rates.items())
    return " | ".join([f"sparsefly {ours:,.0f}", *others])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="+", choices=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    for name in options.workload:
        for threads in options.threads:
            torch.set_num_threads(threads)
            print(f"{name}, {threads} threads: {race(WORKLOADS[name], options.rounds)}", flush=True)


if __name__ == "__main__":
    main()
