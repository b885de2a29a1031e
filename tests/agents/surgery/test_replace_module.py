import pytest
import torch
from torch import nn

from sparsefly.agents.surgery import replace_module


def model_of_three():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Sequential(nn.Linear(4, 2)))


def step(model, *optimizers):
    model.zero_grad()
    model(torch.randn(8, 3)).square().sum().backward()
    for optimizer in optimizers:
        optimizer.step()


def ids(parameters):
    return [id(parameter) for parameter in parameters]


def test_the_new_module_trains_and_the_rest_keep_their_moments():
    model = model_of_three().eval()
    optimizer = torch.optim.Adam(model.named_parameters())
    step(model, optimizer)
    moment = optimizer.state[model[0].weight]["exp_avg"]
    new = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2))

    replace_module(model, "2.0", new, optimizers=[optimizer])

    group = optimizer.param_groups[0]
    named = dict(zip(group["param_names"], ids(group["params"]), strict=True))
    assert named == {name: id(p) for name, p in model.named_parameters()}
    assert ids(optimizer.state) == ids(model[0].parameters())
    assert optimizer.state[model[0].weight]["exp_avg"] is moment
    assert not new.training
    before = [p.clone() for p in new.parameters()]
    step(model, optimizer)
    assert all((p != q).all() for p, q in zip(new.parameters(), before, strict=True))


def test_each_parameter_joins_the_group_of_its_predecessor():
    model = model_of_three()
    groups = [[p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1)]
    optimizer = torch.optim.SGD([{"params": group} for group in groups])
    other = torch.optim.SGD(model[2].parameters())
    replace_module(model, "0", nn.Linear(3, 4), optimizers=[optimizer, other])
    for group, ndim in zip(optimizer.param_groups, (2, 1), strict=True):
        assert ids(group["params"]) == ids(p for p in model.parameters() if p.ndim == ndim)
    assert ids(other.param_groups[0]["params"]) == ids(model[2].parameters())


def test_wrapping_keeps_the_moments_and_an_activation_may_gain_parameters():
    model = model_of_three()
    optimizer = torch.optim.Adam(model.parameters())
    step(model, optimizer)
    replace_module(model, "0", nn.Sequential(model[0], nn.LayerNorm(4)), optimizers=[optimizer])
    replace_module(model, "1", nn.PReLU(), optimizers=[optimizer])
    assert sorted(ids(optimizer.param_groups[0]["params"])) == sorted(ids(model.parameters()))
    step(model, optimizer)
    assert [int(optimizer.state[p]["step"]) for p in model.parameters()] == [2, 2, 1, 1, 1, 2, 2]


def test_a_bad_request_changes_nothing():
    model = model_of_three()
    before = repr(model)
    for name, new, reason in [
        ("7", nn.Tanh(), "no submodule"),
        ("", nn.Tanh(), "itself"),
        ("1", model, "hold itself"),
        ("1", torch.tanh, "nn.Module"),
    ]:
        with pytest.raises((ValueError, TypeError), match=reason):
            replace_module(model, name, new)
    assert repr(model) == before
