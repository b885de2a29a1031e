import pytest
import torch
from torch import nn
from torch.testing import assert_close

from sparsefly.agents.delay.optimizer import DelayedOptimizer
from sparsefly.agents.masks.apply import apply_masks
from sparsefly.agents.surgery import remove_units, replace_module


def with_two_queued():
    model = nn.Sequential(nn.Linear(3, 4), nn.PReLU(), nn.Linear(4, 2))
    apply_masks(model, {"0.weight": [1, 0, 1]})
    optimizer = DelayedOptimizer(torch.optim.SGD(model.parameters(), lr=1.0), delay=2)
    expected = {name: p.detach().clone() for name, p in model.named_parameters()}
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(5, 3)).square().sum().backward()
        optimizer.step()
        for name, parameter in model.named_parameters():
            expected[name] -= parameter.grad
    return model, optimizer, expected


def test_queued_gradients_are_sliced():
    model, optimizer, expected = with_two_queued()
    remove_units(model, "0", [1], example_inputs=torch.randn(5, 3), optimizers=[optimizer])
    optimizer.flush()
    assert_close(model[0].weight, expected["0.weight"][[0, 2, 3]])
    assert_close(model[2].weight, expected["2.weight"][:, [0, 2, 3]])
    assert not model[0].weight[:, 1].any()


@pytest.mark.parametrize(("name", "build"), [("0", lambda: nn.Linear(3, 4)), ("1", nn.Tanh)])
def test_only_the_queued_gradients_of_a_replaced_module_are_dropped(name, build):
    model, optimizer, expected = with_two_queued()
    new = build()
    expected = {key: value for key, value in expected.items() if not key.startswith(name)}
    expected |= {key: p.detach().clone() for key, p in new.named_parameters(prefix=name)}
    replace_module(model, name, new, optimizers=[optimizer])
    optimizer.flush()
    assert_close(dict(model.named_parameters()), expected)
