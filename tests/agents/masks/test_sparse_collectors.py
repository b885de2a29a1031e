from functools import partial

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.envs import GymEnv

from sparsefly.agents.masks.apply import apply_masks
from sparsefly.agents.masks.layers import set_execution
from sparsefly.agents.masks.sparse_linear import SparseLinear


def make_policy():
    listed = SparseLinear(3, 8, inputs=torch.randint(3, (8,)), outputs=torch.randperm(8))
    masked = apply_masks(nn.Linear(8, 1), {"weight": torch.randperm(8) < 4})
    set_execution(masked, "sparse")
    return TensorDictModule(nn.Sequential(listed, nn.Tanh(), masked), ["observation"], ["action"])


pendulum = partial(GymEnv, "Pendulum-v1")


@pytest.mark.parametrize(
    ("kind", "env", "device"),
    [
        (Collector, pendulum, "cpu:0"),  # another device makes the collector copy the policy
        pytest.param(MultiSyncCollector, [pendulum], "cpu:0", marks=pytest.mark.slow),
        pytest.param(MultiSyncCollector, [pendulum], None, marks=pytest.mark.slow),
    ],
)
def test_collectors_follow_weights_masks_and_edges(kind, env, device):
    policy = make_policy()
    collector = kind(env, policy, frames_per_batch=4, total_frames=8, policy_device=device)
    try:
        for batch in collector:
            torch.testing.assert_close(batch["action"], policy.module(batch["observation"]))
            policy.load_state_dict(make_policy().state_dict())
            collector.update_policy_weights_()
    finally:
        collector.shutdown()
