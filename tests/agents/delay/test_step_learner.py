import copy
import gc
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch import nn, optim
from torch.nn.utils import parameters_to_vector

from sparsefly.agents import DelayedOptimizer, LateFeedback, StepLearner
from sparsefly.agents.surgery import remove_units

ROWS = 3


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1)).double()


def pair_loss(model):
    return lambda previous, current: (model(previous["x"]) - 0.9 * model(current["x"]) - 1) ** 2


def build(model, delay=0, **options):
    optimizers = [DelayedOptimizer(optim.Adam(model[i].parameters(), 0.05), delay) for i in (0, 2)]
    return StepLearner(pair_loss(model), optimizers, **options), optimizers


def record():
    return {"x": torch.randn(ROWS, 2, dtype=torch.float64)}


def fresh_gradient(model, pairs, detach=False):
    """From a new graph of the two steps, built one episode at a time on a copy of the model."""
    model = copy.deepcopy(model)
    loss = 0 * parameters_to_vector(model.parameters()).sum()
    for before, after in pairs:
        earlier = model(before).detach() if detach else model(before)
        loss = loss + (earlier - 0.9 * model(after) - 1).square().sum() / len(pairs)
    return loss.detach(), parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))


def gradient(model):
    return parameters_to_vector(parameter.grad for parameter in model.parameters())


@given(
    dones=st.lists(st.tuples(*[st.booleans()] * ROWS), min_size=2, max_size=5),
    restarts=st.booleans(),
    delay=st.integers(0, 2),
)
def test_gradients_equal_a_fresh_two_step_graph_and_never_span_episodes(dones, restarts, delay):
    model, first = network(), record()
    learner, _ = build(model, delay)
    learner.start(first)
    previous = list(first["x"])  # None where the episode has ended
    for done in dones:
        current, restart = record(), record()
        pairs = [(a, b) for a, b in zip(previous, current["x"], strict=True) if a is not None]
        loss, expected = fresh_gradient(model, pairs)
        _, detached = fresh_gradient(model, pairs, detach=True)
        stats = learner.step(
            current, done=torch.tensor(done), restart=restart if restarts else None
        )
        torch.testing.assert_close(gradient(model), expected, rtol=0, atol=1e-10)
        torch.testing.assert_close(stats.losses, [loss], rtol=0, atol=1e-10)
        assert not pairs or (gradient(model) - detached).norm() > 1e-2
        after_end = restart["x"] if restarts else [None] * ROWS
        previous = [after_end[i] if done[i] else current["x"][i] for i in range(ROWS)]


@pytest.mark.parametrize("ended", [[True, False, True], [True] * 3])
def test_ended_rows_may_hold_anything(ended):
    model, ended = network(), torch.tensor(ended)
    learner, _ = build(model, max_grad_norm=1e6)
    steps = [record()["x"].masked_fill(ended[:, None], torch.nan) for _ in range(2)]
    learner.start(record())
    learner.step(record(), done=ended)
    learner.load_state_dict(learner.state_dict() | {"previous": {"x": steps[0]}})
    loss, expected = fresh_gradient(model, list(zip(*(x[~ended] for x in steps), strict=True)))
    torch.testing.assert_close(learner.step({"x": steps[1]}).losses, [loss])
    torch.testing.assert_close(gradient(model), expected)


def test_each_optimiser_is_clipped_apart():
    model, first, second = network(), record(), record()
    _, expected = fresh_gradient(model, list(zip(first["x"], second["x"], strict=True)))
    encoder, head = expected.split([15, 6])
    before = parameters_to_vector(model.parameters())
    optimizers = [optim.SGD(model[i].parameters(), lr=1.0) for i in (0, 2)]
    learner = StepLearner(pair_loss(model), optimizers, max_grad_norm=[0.01, None])
    learner.start(TensorDict(first, batch_size=[ROWS]))
    first["x"].zero_()  # as an env does that reuses its buffer
    stats = learner.step(TensorDict(second, batch_size=[ROWS]))
    torch.testing.assert_close(stats.grad_norms, [encoder.norm(), head.norm()])
    moved = before - parameters_to_vector(model.parameters())
    torch.testing.assert_close(moved, torch.cat([0.01 * encoder / encoder.norm(), head]))


def test_a_loss_each_with_a_shared_parameter_takes_all_gradients_first():
    a, b, shared = (nn.Parameter(torch.tensor([value])) for value in (2.0, 3.0, 5.0))
    losses = [lambda *_: a * b * shared, lambda *_: -a * b * shared**2]
    learner = StepLearner(losses, [optim.SGD([a, shared], lr=1), optim.SGD([b, shared], lr=1)])
    learner.start({"x": torch.zeros(1)})
    stats = learner.step({"x": torch.zeros(1)})
    assert [loss.item() for loss in stats.losses] == [30, -150]
    assert [a.item(), b.item(), shared.item()] == [2 - 15, 3 + 50, 5 - 6 + 60]


def test_sparse_frozen_and_unused_parameters():
    table, unused = nn.Embedding(3, 1, sparse=True), nn.Linear(1, 1)
    unused.bias.requires_grad_(False)
    before = table.weight.detach().clone()
    optimizers = [optim.SGD(module.parameters(), lr=1.0) for module in (table, unused)]
    learner = StepLearner(lambda p, c: table(p["i"]), optimizers, max_grad_norm=0.5)
    learner.start({"i": torch.tensor([0, 0])})
    learner.step({"i": torch.tensor([1, 2])}, done=torch.tensor([False, True]))
    learner.step({"i": torch.tensor([1, 2])})
    torch.testing.assert_close(before - table.weight, torch.tensor([[0.5], [0.5], [0.0]]))
    assert unused.weight.grad is None


def test_resuming_is_identical_and_units_can_be_removed_mid_episode():
    model, resumed = network(), network()
    (learner, optimizers), (twin, twin_optimizers) = build(model, 2), build(resumed, 2)
    learner.start(record())
    for _ in range(3):
        learner.step(record(), done=torch.tensor([False, True, False]))
    file = io.BytesIO()
    torch.save([part.state_dict() for part in (model, learner, *optimizers)], file)
    file.seek(0)
    states = torch.load(file, weights_only=True)
    for part, state in zip((resumed, twin, *twin_optimizers), states, strict=True):
        part.load_state_dict(state)
    for step in [record() for _ in range(4)]:
        learner.step(step)
        twin.step(step)
    torch.testing.assert_close(model.state_dict(), resumed.state_dict(), rtol=0, atol=0)

    remove_units(model, "0", [1, 3], example_inputs=step["x"], optimizers=optimizers)
    last = record()
    _, expected = fresh_gradient(model, list(zip(step["x"], last["x"], strict=True)))
    learner.step(last)
    torch.testing.assert_close(gradient(model), expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("restarts", [False, True])
def test_nothing_waits_for_the_device(restarts):
    """A meta tensor has no values, so any read by the host raises."""
    model = network().to("meta")
    learner, optimizers = build(model, delay=1, max_grad_norm=1.0)
    step, done = {"x": record()["x"].to("meta")}, torch.zeros(ROWS, 1, dtype=bool, device="meta")
    learner.start(step)
    for _ in range(3):
        stats = learner.step(step, done=done, restart=step if restarts else None)
    assert all(value.is_meta for value in stats.losses + stats.grad_norms)
    assert all(optimizer.state for optimizer in optimizers)


def test_no_tensor_outlives_its_step():
    model = network()
    learner, _ = build(model, delay=2)
    feedback = LateFeedback(model)
    learner.start(record())

    def tensors_after(steps):
        for _ in range(steps):
            learner.step(record(), done=torch.rand(ROWS) < 0.3)
            feedback.settle(feedback.predict(record()["x"])[1], torch.sum)
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    assert tensors_after(5) >= tensors_after(50)


@pytest.mark.parametrize(
    ("current", "options", "message"),
    [
        ({}, {}, "one or more names"),
        ({"x": 1.0}, {}, "must be a tensor"),
        ({"x": torch.zeros(4, 2)}, {}, "4 rows, but the batch has 3"),
        ({"x": torch.zeros(3, 2, requires_grad=True) * 2}, {}, "carries an autograd graph"),
        (record(), {"done": torch.zeros(3)}, "boolean"),
        (record(), {"done": torch.zeros(2, dtype=bool)}, "each of 3 rows"),
        (record(), {"restart": record()}, "restart needs done"),
        (record(), {"done": torch.ones(3, dtype=bool), "restart": {"x": torch.ones(3)}}, "shape"),
        ({"x": torch.zeros(3, 3, 2).double()}, {}, "one value a row"),
    ],
)
def test_a_bad_step_changes_nothing(current, options, message):
    model, first = network(), record()
    learner, _ = build(model)
    learner.start(first)
    with pytest.raises(ValueError, match=message):
        learner.step(current, **options)
    assert torch.equal(learner.state_dict()["previous"]["x"], first["x"])
    torch.testing.assert_close(model.state_dict(), network().state_dict(), rtol=0, atol=0)


def test_bad_set_up():
    model = network()
    learner, optimizers = build(model)
    with pytest.raises(RuntimeError, match=r"call start\(\)"):
        learner.step(record())
    with pytest.raises(ValueError, match="format 2"):
        learner.load_state_dict(learner.state_dict() | {"format": 2})
    with pytest.raises(ValueError, match="one or more torch optimisers"):
        StepLearner(pair_loss(model), [])
    with pytest.raises(ValueError, match="loss has 1 entries for 2"):
        StepLearner([pair_loss(model)], optimizers)
    for limit in (0.0, float("nan"), [1.0], [1.0, -1.0]):
        with pytest.raises(ValueError, match="max_grad_norm"):
            build(model, max_grad_norm=limit)
