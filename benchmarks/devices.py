"""Frames a second in training on a GPU and on the same machine's CPU, start-up left out.

python benchmarks/devices.py
"""

import itertools
import statistics

import torch

from sparsefly.agents import PPO, TRPO, make_actor, make_critic
from sparsefly.envs import make_env
from sparsefly.training import Trainer

STEPS = 64


def frames_per_second(recurrent: bool, envs: int, device: str) -> float:
    torch.manual_seed(0)
    env = make_env("plume_memory" if recurrent else "plume", num_envs=envs, seed=0, device=device)
    options = {"hidden": (64,), "memory": "lstm"} if recurrent else {}
    pair = make_actor(env, sparsity=0.8, **options), make_critic(env, **options)
    agent = TRPO(*pair, critic_epochs=2) if recurrent else PPO(*pair, epochs=2)
    trainer = Trainer(agent, env, frames_per_batch=envs * STEPS)
    rates = [stats.frames_per_second for stats in trainer.iterate(4 * envs * STEPS)]
    return statistics.median(rates[1:])


if __name__ == "__main__":
    torch.set_num_threads(2)
    for recurrent, envs in itertools.product((False, True), (128, 1024, 8192)):
        rates = (f"{d} {frames_per_second(recurrent, envs, d):,.0f}" for d in ("cpu", "cuda"))
        print(f"{'LSTM TRPO' if recurrent else 'PPO'}, {envs} envs:", *rates, flush=True)
