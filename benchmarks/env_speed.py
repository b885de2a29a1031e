"""Frames a second of each fly task, resets included, and its reference controller's success.

python benchmarks/env_speed.py [--num-envs 1024] [--device cpu] [--seconds 1] [--reference]
python benchmarks/env_speed.py --paths     # each fast path against the next simpler one
"""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import Context
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from sparsefly.envs import FlyEnv, Start, backend, episodes, make_env, record_flights
from sparsefly.envs.base import BatchedEnv
from sparsefly.envs.tasks import Plume

CASES = [
    *(("plume", {"wind": w}) for w in ("constant", "switch_once", "switch_many", "sparse")),
    ("plume", {"wind": "sparser"}),
    ("plume_memory", {"wind": "mixed"}),
    ("homing", {}),
    ("homing", {"outbound_steps": 100}),
    ("hover", {}),
    ("fixation", {}),
]
PRESETS = [("plume", 256), ("plume_memory", 128), ("homing", 64), ("hover", 256), ("fixation", 64)]
GYMNASIUM = [("CartPole-v1", 64), ("HalfCheetah-v5", 1), ("HalfCheetah-v5", 16)]
EAGER: Any = SimpleNamespace(is_eager=True, report=lambda stage, reason: None)


class PlainStarts(Plume):
    """Its starts never hear that the kernel serves."""

    def starts(self, uniform: Callable[..., torch.Tensor], count: int) -> Start:
        return Context().run(super().starts, uniform, count)


def frames_per_second(env: BatchedEnv, seconds: float) -> float:
    """Step with random actions, as the fast collector does."""
    actions = env.action_spec.rand(torch.Size([64])).unbind(0)
    frames, start = 0, time.perf_counter()
    while not frames or time.perf_counter() - start < seconds:
        for action in actions:
            entries = env.raw_step(action)
            done = entries["terminated"] | entries["truncated"]
            if not done.is_cpu or done.numpy().any():
                env.raw_reset(done)
        if actions[0].is_cuda:
            torch.cuda.synchronize()
        frames += len(actions) * env.num_envs
    return frames / (time.perf_counter() - start)


def lap(env: BatchedEnv, seconds: float, chosen: Any = None, change: Any = None) -> float:
    token = backend.active.set(chosen)
    with change or nullcontext():
        speed = frames_per_second(env, seconds)
    backend.active.reset(token)
    return speed


def compare_paths(seconds: float) -> None:
    def race(label: str, env: BatchedEnv, rival: BatchedEnv | None = None, **simpler: Any) -> None:
        env.raw_reset()
        pair = partial(lap, env), partial(lap, rival or env, **simpler)
        laps = [[run(seconds / 10) for run in pair] for _ in range(10)][1:]  # the first compiles
        fast, plain = map(statistics.median, zip(*laps, strict=True))
        gain = statistics.median(fast / plain for fast, plain in laps)
        print(f"{label:42}{env.num_envs:5}{fast:12,.0f}{plain:12,.0f}{gain:7.2f}×", flush=True)

    print(f"{'Fast path':42}{'Envs':>5}{'With':>12}{'Without':>12}{'Gain':>8}")
    for name, count in PRESETS + GYMNASIUM:
        race(f"{name}: kernel", make_env(name, num_envs=count, seed=0), chosen=EAGER)
    envs = (FlyEnv(task, num_envs=256, seed=0) for task in (Plume(), PlainStarts()))
    race("plume: the kernel's sense in starts", *envs)
    in_torch = patch.object(episodes, "_take_in_numpy", episodes._take_starts)
    for name, count in PRESETS:
        race(f"{name}: restarts in NumPy", make_env(name, num_envs=count, seed=0), change=in_torch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--num-envs", type=int, default=1024)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each case")
    parser.add_argument("--reference", action="store_true", help="also score the controllers")
    parser.add_argument("--paths", action="store_true", help="compare the fast paths instead")
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.paths:
        compare_paths(args.seconds)
        return
    for name, settings in CASES:
        env = make_env(name, num_envs=args.num_envs, seed=0, device=args.device, **settings)
        assert isinstance(env, FlyEnv)
        frames_per_second(env, 0.0)  # compiles
        speed = statistics.median(frames_per_second(env, args.seconds / 3) for _ in range(3))
        label = " ".join([name, *(f"{key}={value}" for key, value in settings.items())])
        line = f"{label:28}{speed:12,.0f} frames/s"
        if args.reference:
            flights = record_flights(env.for_evaluation())
            line += f"   reference {statistics.fmean(flight.success for flight in flights):.1%}"
        print(line)


if __name__ == "__main__":
    main()
