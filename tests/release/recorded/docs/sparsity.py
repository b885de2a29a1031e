import copy

import torch
from torch import nn
from torch.nn.utils import prune

from sparsefly.agents import apply_masks, count_weights

model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
apply_masks(model, {"0.weight": torch.eye(8, 4)})

prune.l1_unstructured(model[2], "weight", amount=0.5)
apply_masks(model)  # adopts what torch's pruning left, and removes its hooks
assert count_weights(copy.deepcopy(model)) == (4 + 8, 32 + 16)

from sparsefly.agents import make_actor
from sparsefly.envs import make_env

env = make_env("plume", num_envs=8, seed=0)
random = make_actor(env, sparsity=0.9, allocation="uniform")
own = make_actor(env, hidden=(9,), masks=[torch.eye(9), None])

from sparsefly.agents import PPO, GradualPruning, make_critic
from sparsefly.training import Trainer

agent = PPO(make_actor(env), make_critic(env))
trainer = Trainer(agent, env, frames_per_batch=64, schedules=[GradualPruning(0.9)])
for stats in trainer.iterate(320):
    print(stats.actor_active_weights, stats.metrics.get("topology/kl"))

for stats in trainer.iterate(448):
    trainer.remove_units([48, 37], by="magnitude")
assert agent.actor.network.layers[2].out_features == 37
