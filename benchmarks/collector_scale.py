"""Bytes and seconds per iteration for each collector, and where one learner stops scaling.

    python benchmarks/collector_scale.py --env HalfCheetah-v5 --envs 16 multi_sync:1 multi_sync:2

Each argument is a collector, with its number of workers after a colon. The "ray" collector starts
Ray, which probes the network: see docs/collectors.md.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from sparsefly.agents import PPO, make_actor, make_critic
from sparsefly.collectors import make_collector
from sparsefly.collectors.worker import pack
from sparsefly.envs import make_env


class Timing(NamedTuple):
    name: str
    workers: int  # 0 for a collector in the learner's process
    start: float
    collect: float
    update: float
    sent: int
    received: int


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    return function(*arguments), time.perf_counter() - started


def measure(names: list[str], settings: argparse.Namespace) -> list[Timing]:
    """The collectors take turns, so that a change in the machine's speed touches them alike."""
    runs = []
    for name in names:
        torch.manual_seed(0)
        kind, _, workers = name.partition(":")
        env = make_env(settings.env, num_envs=settings.envs, seed=0)
        agent = PPO(*(make(env, memory=settings.memory) for make in (make_actor, make_critic)))
        collector = make_collector(
            env, agent.actor, frames_per_batch=settings.frames, kind=kind, workers=int(workers or 1)
        )
        batch, start = timed(collector.collect)
        agent.update(batch, 0.0)
        has_workers = kind in ("multi_sync", "ray")
        count = int(workers or 1) * has_workers
        sizes = count * len(pack(agent.actor)), batch.bytes() * has_workers
        runs.append((name, count, start, sizes, collector, agent, [], []))
    for _ in range(settings.iterations):
        for *_, collector, agent, collecting, updating in runs:
            batch, seconds = timed(collector.collect)
            collecting.append(seconds)
            updating.append(timed(agent.update, batch, 0.0)[1])
    timings = []
    for name, count, start, sizes, collector, _, *seconds in runs:
        collector.close()
        timings.append(Timing(name, count, start, *map(statistics.median, seconds), *sizes))
    return timings


def report(timings: list[Timing], frames: int) -> None:
    print("collector     start s  collect s  update s  collected/s  sent kB  received kB")
    for t in timings:
        print(
            f"{t.name:13} {t.start:7.1f} {t.collect:10.4f} {t.update:9.4f} "
            f"{frames / t.collect:12,.0f} {t.sent / 1e3:8.0f} {t.received / 1e3:12.0f}"
        )
    alone = {t.name.partition(":")[0]: t for t in timings if t.workers == 1}
    for t in timings:
        if t.workers > 1 and (one := alone.get(t.name.partition(":")[0])):
            print(f"{t.name} collects {one.collect / t.collect:.2f} times as fast as {one.name}")
    # With each worker's share held fixed, the update grows with the batch. With the batch held
    # fixed, collecting shrinks as 1 / workers at best. Either way the two meet at this count.
    for one in alone.values():
        print(
            f"{one.name}: the update takes as long as collecting at {one.collect / one.update:.1f} "
            f"workers, and no number of them passes {frames / one.update:,.0f} frames/s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = ["fast", "sync", "multi_sync:1", "multi_sync:2"]
    parser.add_argument("collectors", nargs="*", default=default)
    parser.add_argument("--env", default="plume")
    parser.add_argument("--envs", type=int, default=256)
    parser.add_argument("--frames", type=int, default=8192, help="in each iteration")
    parser.add_argument("--memory", choices=["lstm"])
    parser.add_argument("--iterations", type=int, default=7)
    settings = parser.parse_args()
    report(measure(settings.collectors, settings), settings.frames)


if __name__ == "__main__":
    main()
