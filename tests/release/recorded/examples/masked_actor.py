"""Hands a pruned network to TorchRL's collector, and trains only its unmasked weights."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.nn.utils import prune
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper, InitTracker, TransformedEnv

from sparsefly.agents import apply_masks


class Mirror(gym.Env):
    """Shows a number. The best action is its negative."""

    observation_space = action_space = gym.spaces.Box(-1.0, 1.0, (1,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.number = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.number, {}

    def step(self, action: np.ndarray) -> tuple:
        return self.number, -((action + self.number) ** 2).item(), True, False, {}


torch.manual_seed(0)
layer = nn.Linear(1, 5)
model = nn.Sequential(layer, nn.Tanh(), nn.Linear(5, 1))
prune.custom_from_mask(layer, "weight", torch.tensor([[1], [0], [0], [1], [0]]))
apply_masks(model)  # takes over the mask; without this line, the model can't be copied
actor = TensorDictModule(model, ["observation"], ["action"])

env = TransformedEnv(GymWrapper(Mirror()), InitTracker())
env.set_seed(0)
# Naming another device makes the collector copy the actor.
collector = Collector(env, actor, frames_per_batch=8, total_frames=160, policy_device="cpu:0")
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
before, losses = layer.weight.detach().clone(), []
for batch in collector:
    loss = (model(batch["observation"]) + batch["observation"]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    collector.update_policy_weights_()
    losses.append(loss.item())
collector.shutdown()

restored = pickle.loads(pickle.dumps(copy.deepcopy(actor)))
print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} at the end")
print("first-layer weights that moved:", (layer.weight != before).flatten().int().tolist())
