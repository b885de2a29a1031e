"""Frames a second in training, with the contenders taking turns and start-up left out.

python benchmarks/training_speed.py plume wide      # needs nothing more
python benchmarks/training_speed.py A B C D E       # needs the peers and mujoco extras
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from contenders import (
    Clock,
    Iteration,
    env_alone,
    sparsefly,
    stable_baselines,
    stock_torchrl,
)
from workloads import WORKLOADS, Workload

PEER_ENVS = ["batched", "dummy", "subprocess"]


def contenders(load: Workload, peer_envs: list[str]) -> dict[str, Callable[[Clock], Iteration]]:
    found = {"sparsefly": partial(sparsefly, load)}
    if load.sparsity:
        return found | {"dense": partial(sparsefly, load._replace(sparsity=0.0))}
    if not load.env.startswith("plume"):
        for kind in peer_envs:
            found[f"SB3, {kind}"] = partial(stable_baselines, load, vectorisation=kind)
    if load.algorithm == "ppo":
        found["stock TorchRL"] = partial(stock_torchrl, load)
    return found | {"env alone": partial(env_alone, load)}


def race(builders: dict[str, Callable[[Clock], Iteration]], frames: int, seconds: float) -> None:
    torch.manual_seed(0)
    clock = Clock()
    runs = {name: build(clock) for name, build in builders.items()}
    laps: dict[str, list[tuple[float, float, float]]] = {name: [] for name in runs}
    # The first lap warms up, and at least three more follow.
    while len(laps["sparsefly"]) < 4 or sum(t[0] for ts in laps.values() for t in ts[1:]) < seconds:
        for name, iteration in runs.items():
            clock.clear()
            started = time.perf_counter()
            iteration()
            total = clock["env"] if name == "env alone" else time.perf_counter() - started
            laps[name].append((total, clock["env"], clock["collect"] or total))
    medians = {n: list(map(statistics.median, zip(*t[1:], strict=True))) for n, t in laps.items()}
    print(f"{'':19}frames/s our lead     env  policy  update  (µs a frame)")
    for name, (total, env, collect) in medians.items():
        split = "".join(f"{1e6 * t / frames:8.1f}" for t in (env, collect - env, total - collect))
        lead = total / medians["sparsefly"][0]
        print(f"{name:16}{frames / total:11,.0f}{lead:8.1f}×{split}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="+", choices=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=10, help="at least, for each race")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--peer-envs", nargs="+", choices=PEER_ENVS, default=PEER_ENVS)
    options = parser.parse_args()
    for name in options.workload:
        for threads in options.threads:
            torch.set_num_threads(threads)
            print(f"\n{name}, threads: {threads}")
            load = WORKLOADS[name]
            race(contenders(load, options.peer_envs), load.envs * load.steps, options.seconds)


if __name__ == "__main__":
    main()
