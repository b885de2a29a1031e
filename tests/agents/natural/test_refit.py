import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Independent, Normal
from torch.nn import functional as F
from toys import Toy, networks, own_networks

from sparsefly.agents import PPO, GradualPruning, apply_masks, count_weights
from sparsefly.agents.natural import refit
from sparsefly.agents.networks.adapter import log_prob, value
from sparsefly.training import Trainer


@given(st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_a_linear_policy_gets_its_least_squares_fit(monkeypatch, inputs, outputs, bias):
    monkeypatch.setattr(refit, "_DAMPING", 0.0)
    monkeypatch.setattr(refit, "_NEGLIGIBLE_KL", 0.0)
    layer = apply_masks(nn.Linear(inputs, outputs, bias).double(), {"weight": 1})
    layer.log_std = nn.Parameter(torch.zeros(outputs).double())
    x = torch.randn(40, inputs).double() + torch.randn(40, 1)
    wanted, mask = layer(x).detach(), torch.rand(outputs, inputs) < 0.6
    with refit.refitted(layer, lambda: Independent(Normal(layer(x), layer.log_std.exp()), 1)):
        apply_masks(layer, {"weight": mask})
    assert not layer.weight[~mask].any()
    assert layer.log_std.abs().max() < 1e-9
    for unit, kept in enumerate(mask):
        columns = torch.cat([x[:, kept], x.new_full((40, 1), float(bias))], 1)
        best = columns @ torch.linalg.pinv(columns) @ wanted[:, unit]
        torch.testing.assert_close(layer(x)[:, unit], best, atol=1e-6, rtol=1e-6)


def test_a_step_that_only_hurts_is_taken_back(monkeypatch):
    monkeypatch.setattr(refit, "conjugate_gradient", lambda _, downhill, steps: (-downhill, None))
    layer, x = apply_masks(nn.Linear(3, 1), {"weight": 1}), torch.randn(40, 3) + 5
    with refit.refitted(layer, lambda: Normal(layer(x), 0.01)):
        apply_masks(layer, {"weight": torch.tensor([[False, False, True]])})
        cut = copy.deepcopy(layer.state_dict())
    torch.testing.assert_close(layer.state_dict(), cut, atol=0, rtol=0)


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("built_in", [False, True])
def test_refitting_shrinks_both_jolts_and_keeps_the_count(monkeypatch, built_in, recurrent):
    monkeypatch.setattr(refit, "_NEGLIGIBLE_KL", 0.0)  # a new LSTM loses less than that
    memory, jolts = "lstm" if recurrent else None, []
    pair = networks(Toy(64), memory=memory) if built_in else own_networks(recurrent)
    for refits in (False, True):
        torch.manual_seed(0)
        agent = PPO(*copy.deepcopy(pair))
        schedule = GradualPruning(0.3, start=1, end=1, refit=refits, critic=True)
        schedule.prepare(agent)
        list(Trainer(agent, Toy(64), frames_per_batch=512).iterate(512))
        runs = ((log_prob, agent.actor), (value, agent.critic))
        before = [run(model, agent.latest) for run, model in runs]
        schedule.apply(agent, 0.5, 1.0)
        after = [run(model, agent.latest) for run, model in runs]
        jolts.append(torch.stack([F.mse_loss(*both) for both in zip(before, after, strict=True)]))
        count = count_weights(agent.actor)
        assert count.active == round(0.7 * count.total)
    assert (jolts[1] < jolts[0] / 2).all()
