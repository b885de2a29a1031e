import torch
from torch import nn
from torch.distributions import Independent, Normal

from sparsefly.agents import Fisher, TrustRegion

model = nn.ModuleDict({"core": nn.LSTM(3, 16), "head": nn.Linear(16, 4)})
observations = torch.randn(20, 8, 3)


def policy():
    mean, log_std = model["head"](model["core"](observations)[0]).chunk(2, -1)
    return Independent(Normal(mean, log_std.exp()), 1)


fisher = Fisher(model, policy, damping=0.01)
v = torch.randn(sum(p.numel() for p in model.parameters()))
assert v @ (fisher @ v) > 0

step = TrustRegion(max_kl=0.01).step(model, policy, lambda now: -now.mean.square().mean())
assert step.accepted and step.kl <= 0.01
