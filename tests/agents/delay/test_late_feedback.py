import copy
import pickle
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from sparsefly.agents import LateFeedback
from sparsefly.agents.masks.apply import apply_masks
from sparsefly.agents.surgery import remove_units


class Noisy(nn.Module):
    """Random draws, running statistics, a masked recurrent layer and tied weights."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4)
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4))
        self.body[3].weight = self.body[0].weight
        self.log_std = nn.Parameter(torch.zeros(4))
        apply_masks(self, {"lstm.weight_hh_l0": torch.rand(16, 4) < 0.5})

    def forward(self, x, scale=1.0):
        mean = self.body(self.lstm(x)[0])
        return mean + scale * self.log_std.exp() * torch.randn_like(mean)


def objective(model, output):
    return (output - 1).square().mean() + model.log_std.exp().sum()


def total(output):
    return output.sum()


def check_settling_in(order, device):
    model = Noisy().to(device, torch.float64)
    feedback, expected = LateFeedback(model), {}
    x = torch.empty(5, 3, dtype=torch.float64, device=device)
    for t in range(len(order)):
        twin = copy.deepcopy(model.train(t != 1 or device == "cuda"))  # cuDNN needs train mode
        x.normal_()
        torch.manual_seed(t)
        reference = twin(x, scale=0.5)
        loss = objective(twin, reference)
        torch.manual_seed(t)
        output, ticket = feedback.predict(x, scale=0.5)
        torch.testing.assert_close(output, reference, rtol=0, atol=1e-10)
        assert not output.requires_grad
        expected[ticket] = loss.detach(), torch.autograd.grad(loss, list(twin.parameters()))
        output.zero_()
        for parameter in model.parameters():
            parameter.data.add_(0.1 * torch.randn_like(parameter))
    for ticket in order:
        model.zero_grad()
        state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
        loss = feedback.settle(ticket, lambda output: objective(model, output))
        found = loss, tuple(parameter.grad for parameter in model.parameters())
        torch.testing.assert_close(found, expected[ticket], rtol=0, atol=1e-10)
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
        assert torch.equal(torch.get_rng_state(), random_state)
        assert all(module.training for module in model.modules())
    assert feedback.open_tickets == []


@given(order=st.permutations(range(3)))
def test_gradient_is_that_of_the_old_weights_and_draws_in_any_order(order):
    check_settling_in(order, "cpu")


@pytest.mark.cuda
def test_draws_are_replayed_on_cuda():
    check_settling_in([2, 0, 1], "cuda")


def test_gradients_add_up_and_frozen_parameters_get_none():
    model = nn.Linear(1, 1)
    model.bias.requires_grad_(False)
    feedback = LateFeedback(model)
    for _, ticket in [feedback.predict(torch.tensor([x])) for x in (2.0, 5.0)]:
        feedback.settle(ticket, total)
    assert (model.weight.grad.item(), model.bias.grad) == (7.0, None)


def test_a_tensordict_module():
    layer = nn.Linear(1, 1)
    feedback = LateFeedback(TensorDictModule(layer, ["x"], ["x"]))
    _, ticket = feedback.predict(TensorDict(x=torch.tensor([[3.0]]), batch_size=[1]))
    feedback.settle(ticket, lambda output: output["x"].sum())
    assert layer.weight.grad.item() == 3.0


class OwnNoise(nn.Linear):
    def __init__(self):
        super().__init__(1, 1, bias=False)
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, x):
        return super().forward(x * torch.randn(1, generator=self.generator))


def test_a_named_generator_is_replayed_also_after_pickling():
    model = OwnNoise()
    feedback = LateFeedback(model, generators=[model.generator])
    output, ticket = feedback.predict(torch.ones(1))
    model, feedback = pickle.loads(pickle.dumps((model, feedback)))
    feedback.settle(ticket, total)
    torch.testing.assert_close(model.weight.grad, output / model.weight.detach())


def test_randomness_that_cannot_be_replayed_is_reported():
    draws, hooked = random.Random(0), nn.Linear(1, 1)
    hooked.register_forward_hook(lambda *call: call[2] + draws.random())
    for model in (OwnNoise(), hooked):
        feedback = LateFeedback(model)
        _, ticket = feedback.predict(torch.ones(1))
        with pytest.raises(RuntimeError, match="different output"):
            feedback.settle(ticket, total)
        assert model.weight.grad is None


def test_weights_masked_since_get_no_gradient():
    model = apply_masks(nn.Linear(3, 1), {"weight": [1, 1, 0]})
    feedback = LateFeedback(model)
    _, ticket = feedback.predict(torch.ones(3))
    apply_masks(model, {"weight": [1, 0, 1]})
    feedback.settle(ticket, total)
    assert model.weight.grad.tolist() == [[1, 0, 0]]


def test_a_ticket_from_before_the_first_mask():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    x = torch.ones(2)
    expected = torch.autograd.grad(model(x).sum(), model[1].weight)[0]
    feedback = LateFeedback(model)
    _, ticket = feedback.predict(x)
    apply_masks(model, {"0.weight": [1, 0]})
    feedback.settle(ticket, total)
    assert torch.equal(model[1].weight.grad, expected)
    assert model[0].weight.grad.bool().tolist() == [[True, False]] * 2
    assert model[0].weight_mask.tolist() == [[True, False]] * 2


def test_a_ticket_from_before_units_were_removed_can_only_be_cancelled():
    model, x = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1)), torch.ones(2, 2)
    feedback = LateFeedback(model)
    _, ticket = feedback.predict(x)
    remove_units(model, "0", [1], example_inputs=x)
    with pytest.raises(RuntimeError, match="shapes have changed"):
        feedback.settle(ticket, total)
    feedback.cancel(ticket)
    feedback.settle(feedback.predict(x)[1], total)
    assert model[0].weight.grad.shape == (2, 2)


def test_the_limit_and_bad_calls_lose_nothing():
    model, x = nn.Linear(2, 2), torch.ones(2)
    feedback = LateFeedback(model, max_open=2)
    with pytest.raises(ValueError, match="carries an autograd graph"):
        feedback.predict(model(x))
    first, second = feedback.predict(x)[1], feedback.predict(x)[1]
    with pytest.raises(RuntimeError, match=r"2 tickets are open.*max_open"):
        feedback.predict(x)
    with pytest.raises(ValueError, match="one element"):
        feedback.settle(first, lambda output: output)
    with pytest.raises(TypeError, match="function of the output"):
        feedback.settle(first, torch.ones(()))
    assert feedback.open_tickets == [first, second]
    feedback.settle(first, total)
    assert model.bias.grad.tolist() == [1, 1]
    with pytest.raises(ValueError, match="already closed"):
        feedback.settle(first, total)
    with pytest.raises(ValueError, match="never issued"):
        feedback.cancel(9)
    assert feedback.predict(x)[1] == 2
    with pytest.raises(ValueError, match="max_open"):
        LateFeedback(model, max_open=0)
