"""What each fast path buys over the next simpler one, and what its self-check costs.

python benchmarks/fast_paths.py            # the two forms take turns, an iteration each
python benchmarks/fast_paths.py --checks
"""

import argparse
import logging
import statistics
import time
from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from contenders import Clock, Workload, trainer_for
from workloads import WORKLOADS

from sparsefly.agents.backends import acting, choice
from sparsefly.agents.backends.check import Declined
from sparsefly.envs.episodes import Episodes
from sparsefly.envs.gym.cartpole import CartPoles
from sparsefly.training import build_trainer, resolve

WORKLOADS["320 wide"] = Workload("plume", 64, 64, 1024, 2, width=320)


class Case(NamedTuple):
    path: str
    workload: str
    phase: str
    off: tuple[str, ...] = ()  # on both sides


CASES = [
    Case("rollout", "F", "collect"),
    Case("rollout", "C", "collect"),
    Case("arrays", "C", "collect", ("rollout",)),
    Case("arrays", "E", "collect"),
    Case("acting", "320 wide", "collect"),
    Case("estimates", "F", "update"),
    Case("ppo", "A", "update", ("estimates",)),
    Case("ppo", "C", "update", ("estimates",)),
    Case("ppo", "E", "update"),
    Case("critic", "D", "update"),
    Case("outputs", "C", "values", ("estimates",)),
    Case("cell", "E", "update", ("ppo",)),
    Case("fisher", "D", "update"),
    Case("fisher", "memory", "update"),
    Case("layers", "wide", "update"),
    Case("layer", "wide", "update", ("layers",)),
    Case("sparse", "wide", "update", ("layers",)),
]


def without(paths: Collection[str]) -> ExitStack:
    def decline(*_: Any) -> None:
        raise Declined

    stack, load = ExitStack(), choice._load
    stack.enter_context(patch.object(choice, "_load", lambda n: decline if n in paths else load(n)))
    if "arrays" in paths:
        stack.enter_context(patch.object(acting, "layout_of", decline))
    if "rollout" in paths:
        stack.enter_context(patch.object(CartPoles, "can_roll", lambda _: False))
    return stack


def race(case: Case, laps: int) -> None:
    trainer, clock, seconds = trainer_for(WORKLOADS[case.workload]), Clock(), []
    if case.phase == "values":  # not otherwise, as a replaced method is not skipped
        clock.watch("time/values", trainer.agent, "estimate_advantages")
    iterations = trainer.iterate(1e12)
    for _ in range(1 + laps):  # the first warms up
        seconds.append([])
        for off in (case.off, (*case.off, case.path)):
            clock.clear()
            with without(off):
                times = next(iterations).metrics | dict(clock)
            seconds[-1].append(times[f"time/{case.phase}"])
    fast, plain = map(statistics.median, zip(*seconds[1:], strict=True))
    gain = statistics.median(b / a for a, b in seconds[1:])
    name = f"{case.path:10}{case.workload:10}{case.phase:9}"
    print(f"{name}{1e3 * fast:9.1f}{1e3 * plain:10.1f}{gain:7.2f}×", flush=True)


def time_checks(overrides: str) -> None:
    """In a second trainer, so that loading the kernels, which a run needs anyway, is left out."""
    spent: Counter[str] = Counter()

    def timed(function: Any) -> Any:
        def call(subject: Any, *args: Any) -> Any:
            started = time.perf_counter()
            result = function(subject, *args)
            spent[type(subject).__name__] += time.perf_counter() - started  # pyright: ignore
            return result

        return call

    with (
        patch.object(choice, "difference", timed(choice.difference)),
        patch.object(Episodes, "_trial", timed(Episodes._trial)),
    ):
        for seed in (0, 1):
            spent.clear()
            config = resolve([*overrides.split(), f"env.max_speed={2 + seed / 100}"])
            next(build_trainer(config).iterate(1e9))
    parts = ", ".join(f"{name} {seconds:.3f}" for name, seconds in spent.items())
    print(f"{overrides}: {spent.total():.2f} s ({parts})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="*", help="by default all")
    parser.add_argument("--laps", type=int, default=9)
    parser.add_argument("--checks", action="store_true")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    if options.checks:
        for overrides in ("agent=sparse_ppo", "agent=lstm_trpo env=plume_memory"):
            time_checks(overrides)
        return
    torch.set_num_threads(1)
    print(f"{'path':10}{'workload':10}{'phase':9}{'with, ms':>9}{'without':>10}{'gain':>8}")
    for case in CASES:
        if case.path in (options.path or [case.path]):
            race(case, options.laps)


if __name__ == "__main__":
    main()
