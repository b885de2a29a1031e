"""Trains Stable-Baselines3 on the task of a sparsefly config, and scores it on the same episodes.

It gets the config's batch, networks, initial σ, γ and λ, with normalised observations and rewards.
PPO also gets its epochs, minibatch and falling learning rate. TRPO keeps its own published step
sizes and critic passes, as it can't lower its KL limit over training.
"""

from typing import Any

import numpy as np
import sb3_contrib
import stable_baselines3
import torch
from peer_env import BatchedVecEnv
from stable_baselines3.common.vec_env import VecNormalize

from sparsefly.training.config.experiment import build_env


def peer_result(config: dict[str, Any]) -> dict[str, Any]:
    torch.set_num_threads(1)
    agent, envs = config["agent"], config["env"]["num_envs"]
    env = BatchedVecEnv(config["env"]["id"], envs, config["seed"])
    env = VecNormalize(env, gamma=agent["gamma"])
    shared = {
        "n_steps": config["frames_per_batch"] // envs,
        "gamma": agent["gamma"],
        "gae_lambda": agent["gae_lambda"],
        "policy_kwargs": {"log_std_init": config["actor"]["log_std"]},
        "seed": config["seed"],
        "device": "cpu",
    }
    if agent["algorithm"] == "trpo":
        model = sb3_contrib.TRPO("MlpPolicy", env, **shared)
    else:
        shared |= {"n_epochs": agent["epochs"], "batch_size": agent["minibatch_size"]}
        shared["learning_rate"] = lambda left: max(left, 0) * agent["learning_rate"]
        model = stable_baselines3.PPO("MlpPolicy", env, **shared)
    model.learn(config["total_frames"])

    scored = build_env(config, num_envs=1).for_evaluation()
    now, returns = scored.raw_reset(), np.zeros(scored.num_envs)
    running = np.ones(scored.num_envs, bool)
    while running.any():
        seen = env.normalize_obs(now["observation"].numpy())
        now = scored.raw_step(torch.from_numpy(model.predict(seen, deterministic=True)[0]))
        returns += running * now["reward"].numpy()[:, 0]
        running &= ~(done := now["terminated"] | now["truncated"]).numpy()[:, 0]
        now = scored.raw_reset(done)
    return {"frames": model.num_timesteps, "sparsity": 0, "return": returns.mean(), "success": None}
