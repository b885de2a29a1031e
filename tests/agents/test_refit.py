import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from toys import Toy, networks

from sparsefly.agents import PPO, GradualPruning, apply_masks, count_weights
from sparsefly.agents.masks import refit
from sparsefly.training import Trainer


@given(st.integers(1, 6), st.integers(1, 5), st.booleans())
def test_each_unit_gets_its_least_squares_fit(monkeypatch, inputs, outputs, bias):
    monkeypatch.setattr(refit, "_RIDGE", 0.0)
    layer = apply_masks(nn.Linear(inputs, outputs, bias).double(), {"weight": 1})
    x = torch.randn(40, inputs).double() + torch.randn(40, 1)
    wanted, mask = layer(x).detach(), torch.rand(outputs, inputs) < 0.6
    with refit.refitted(layer, lambda: layer(x)):
        apply_masks(layer, {"weight": mask})
    assert not layer.weight[~mask].any()
    assert not layer._forward_hooks | layer._forward_pre_hooks
    for unit, kept in enumerate(mask):
        columns = torch.cat([x[:, kept], x.new_full((40, 1), float(bias))], 1)
        best = columns @ torch.linalg.pinv(columns) @ wanted[:, unit]
        torch.testing.assert_close(layer(x)[:, unit], best, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("memory", [None, "lstm"])
def test_refitting_shrinks_the_jolt_and_keeps_the_count(memory):
    pair, jolts = networks(Toy(64), memory=memory), []
    for refits in (False, True):
        torch.manual_seed(0)
        agent = PPO(*copy.deepcopy(pair))
        schedule = GradualPruning(0.3, start=1, end=1, refit=refits, critic=True)
        (stats,) = Trainer(agent, Toy(64), frames_per_batch=512, schedules=[schedule]).iterate(512)
        count = count_weights(agent.actor)
        assert count.active == round(0.7 * count.total)
        jolts.append(stats.metrics["topology/kl"])
    assert jolts[1] < jolts[0] / 2
