"""Frames a second of each fly task, resets included, and its reference controller's success.

python benchmarks/env_speed.py [--num-envs 1024] [--device cpu] [--seconds 1] [--reference]
"""

import argparse
import statistics
import time

import torch

from sparsefly.envs import FlyEnv, make_env
from sparsefly.envs.flights import record_flights

CASES = [
    *(("plume", {"wind": w}) for w in ("constant", "switch_once", "switch_many", "sparse")),
    ("plume", {"wind": "sparser"}),
    ("plume_memory", {"wind": "mixed"}),
    ("homing", {}),
    ("homing", {"outbound_steps": 100}),
    ("hover", {}),
    ("fixation", {}),
]


def frames_per_second(env: FlyEnv, seconds: float) -> float:
    """Step with random actions, as the fast collector does."""
    actions = (
        2 * torch.rand(64, env.num_envs, env.task.action_size, device=env.device) - 1
    ).unbind()
    frames, start = 0, time.perf_counter()
    while not frames or time.perf_counter() - start < seconds:
        for action in actions:
            entries = env.raw_step(action)
            env.raw_reset(entries["terminated"] | entries["truncated"])
        env.state[0, 0].item()  # waits for a GPU
        frames += len(actions) * env.num_envs
    return frames / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--num-envs", type=int, default=1024)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each case")
    parser.add_argument("--reference", action="store_true", help="also score the controllers")
    args = parser.parse_args()
    torch.set_num_threads(1)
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
