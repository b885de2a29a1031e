import runpy
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

EXAMPLES = Path(__file__).parents[3] / "examples"


def errors_by_hand(example, delay):
    """w[t+1] = Adam(w[t], g[t - delay]), from a plain list of gradients."""
    torch.manual_seed(0)
    model = example["NoisyRegressor"]()
    weights = list(model.parameters())
    adam, gradients, errors = torch.optim.Adam(weights, lr=5e-3), [], []
    for t in range(example["STEPS"]):
        x, target = example["observe"]()
        loss = (model(x) - target).square().mean()
        errors.append(loss.item())
        gradients.append(torch.autograd.grad(loss, weights))
        if t >= delay:
            for weight, gradient in zip(weights, gradients[t - delay], strict=True):
                weight.grad = gradient
            adam.step()
    return errors


def test_late_updates_and_late_targets_both_learn_five_steps_late():
    example = runpy.run_path(str(EXAMPLES / "delayed_regression.py"))
    late_updates, late_targets = example["main"]()
    expected = errors_by_hand(example, delay=5)
    assert late_updates == pytest.approx(expected, rel=1e-4)
    assert late_targets == pytest.approx(expected, rel=1e-4)
    assert sum(expected[-50:]) / 50 < 0.1  # always answering 0 would score 0.52


def test_gflownet_steps_both_optimisers_at_each_transition_and_samples_the_target():
    example = runpy.run_path(str(EXAMPLES / "gflownet.py"))
    steps, transitions, walk = Counter(), [], example["walk"]

    def count(optimizer, *_):
        steps[optimizer] += all(p.grad is not None for p in optimizer.param_groups[0]["params"])

    def counted_walk(model, cell):
        transitions.append(0)
        for transition in walk(model, cell):
            transitions[-1] += 1
            yield transition

    example["main"].__globals__["walk"] = counted_walk
    with register_optimizer_step_post_hook(count):
        shares = example["main"]()
    assert list(steps.values()) == [sum(transitions[:-1])] * 2  # the last walk only samples
    target = example["REWARD"] / example["REWARD"].sum()
    assert (shares - target).abs().sum() / 2 < 0.05  # in total variation
    assert (torch.full_like(target, 1 / target.numel()) - target).abs().sum() / 2 > 0.3
