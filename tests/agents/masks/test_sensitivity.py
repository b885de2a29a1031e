import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from toys import Toy, networks

from sparsefly.agents import PPO, GradualPruning, apply_masks, count_weights
from sparsefly.agents.masks import pruning
from sparsefly.agents.masks.pruning import prune_by_magnitude
from sparsefly.training import Trainer


@settings(max_examples=6)
@given(st.integers(1, 4), st.integers(1, 9), st.booleans())
def test_the_estimate_approaches_the_jacobians_column_norms(monkeypatch, width, rows, frozen):
    monkeypatch.setattr(pruning, "PROBES", 500)
    model = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 1)).double()
    apply_masks(model, {"0.weight": torch.rand(width, 3) < 0.7, "2.weight": 1})
    x, weights = torch.randn(rows, 3).double(), [model[0].weight, model[2].weight]
    each = [torch.autograd.grad(model(row).sum(), weights) for row in x]
    model[0].requires_grad_(not frozen)
    found = pruning.sensitivities(model, lambda: model(x))
    for weight, slopes in zip(weights, zip(*each, strict=True), strict=True):
        exact = torch.stack(slopes).square().mean(0).sqrt()
        torch.testing.assert_close(found[weight], exact, rtol=0.15, atol=1e-12)
    assert model[0].weight.requires_grad != frozen
    assert all(parameter.grad is None for parameter in model.parameters())


def test_large_weights_of_a_unit_that_nothing_reads_go_first():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    with torch.no_grad():
        model[0].weight.copy_(torch.tensor([[0.1, 0.1], [9.0, 9.0]]))
    apply_masks(model, {"1.weight": torch.tensor([[True, False]])})
    scales = pruning.sensitivities(model, lambda: model(torch.randn(20, 2)))
    prune_by_magnitude(model, 0.5, "global", scales=scales)
    assert model[0].weight_mask.tolist() == [[True, True], [False, False]]


@pytest.mark.parametrize("options", [{}, {"memory": "lstm"}])
@pytest.mark.parametrize("discrete", [False, True])
def test_ranking_by_fisher_costs_less_kl_and_keeps_the_count(options, discrete):
    pair, jolts = networks(Toy(64, discrete), **options), []
    for by in ("magnitude", "fisher"):
        torch.manual_seed(0)
        agent = PPO(*copy.deepcopy(pair))
        schedule = GradualPruning(0.3, start=1, end=1, scope="global", by=by, critic=True)
        trainer = Trainer(agent, Toy(64, discrete), frames_per_batch=512, schedules=[schedule])
        (stats,) = trainer.iterate(512)
        for count in map(count_weights, (agent.actor, agent.critic)):
            assert count.active == round(0.7 * count.total)
        jolts.append(stats.metrics["topology/kl"])
    assert jolts[1] < jolts[0]


def test_an_unknown_ranking_is_refused():
    with pytest.raises(ValueError, match="by must be one of magnitude, fisher, not 'size'"):
        GradualPruning(by="size")
