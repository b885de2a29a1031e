import copy
import io
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim
from torch.nn.utils import parameters_to_vector

from sparsefly.agents import DelayedOptimizer
from sparsefly.agents.masks.apply import apply_masks
from sparsefly.agents.surgery import remove_units

OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.05, momentum=0.9, nesterov=True, foreach=True),
    "adam": partial(optim.Adam, lr=0.01),
    "fused_adamw": partial(optim.AdamW, lr=0.01, fused=True),
    "rmsprop": partial(optim.RMSprop, lr=0.01),
}


def build(kind="adam", delay=3, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 2)).double()
    wrapped = OPTIMIZERS[kind](model.parameters())
    return model, wrapped if delay is None else DelayedOptimizer(wrapped, delay, **options)


def train(model, optimizer, steps, set_to_none=True):
    for t in steps:
        x = torch.randn(8, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(t))
        optimizer.zero_grad(set_to_none)
        (model(x) - x[:, :2].sin()).square().mean().backward()
        optimizer.step()
    return parameters_to_vector(model.parameters()).detach()


def scalar():
    return nn.Parameter(torch.zeros((), dtype=torch.float64))


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_delay_zero_is_bit_identical_to_the_wrapped_optimiser(kind):
    assert torch.equal(train(*build(kind, 0), range(20)), train(*build(kind, None), range(20)))


@pytest.mark.parametrize("delay", [1, 2, 5])
@pytest.mark.parametrize("kind", ["sgd", "adam", "compensated"])
def test_follows_the_recurrence_with_clipping_and_a_schedule(kind, delay):
    rng = np.random.default_rng(0)
    xs, ys, w = rng.normal(size=(30, 4)), rng.normal(size=30), rng.normal(size=4)
    weight = nn.Parameter(torch.tensor(w))
    strength = 0.5 if kind == "compensated" else 0.0
    wrapped = (optim.Adam if kind == "adam" else optim.SGD)([weight], lr=0.1)
    optimizer = DelayedOptimizer(wrapped, delay=delay, compensation=strength)
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    history, m, v = [], 0.0, 0.0
    for t, (x, y) in enumerate(zip(xs, ys, strict=True)):
        optimizer.zero_grad()
        ((weight @ torch.tensor(x) - y) ** 2 / 2).backward()
        nn.utils.clip_grad_value_([weight], 1.0)
        optimizer.step()
        schedule.step()

        history.append((((w @ x - y) * x).clip(-1, 1), w))
        if t >= delay:
            g, then = history[t - delay]
            g = g + strength * g**2 * (w - then)
            if kind == "adam":
                n = t - delay + 1
                m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
                g = m / (1 - 0.9**n) / (np.sqrt(v / (1 - 0.999**n)) + 1e-8)
            w = w - 0.1 * 0.95**t * g
        np.testing.assert_allclose(weight.detach(), w, rtol=0, atol=1e-12)


@given(
    delay=st.integers(0, 6),
    gradients=st.lists(st.tuples(*[st.none() | st.floats(-5, 5)] * 2), max_size=12),
)
def test_after_a_flush_every_gradient_was_applied_once_in_order(delay, gradients):
    """Also with two groups, one of them added later, and gradients that come and go."""
    results = []
    for wrap in (lambda o: o, partial(DelayedOptimizer, delay=delay)):
        weights = scalar(), scalar()
        optimizer = wrap(optim.AdamW([weights[0]], lr=0.1))
        optimizer.add_param_group({"params": [weights[1]], "lr": 0.3})
        for pair in gradients:
            for weight, g in zip(weights, pair, strict=True):
                weight.grad = None if g is None else torch.tensor(g, dtype=torch.float64)
            optimizer.step()
        if isinstance(optimizer, DelayedOptimizer):
            assert optimizer.pending == min(delay, len(gradients))
            optimizer.flush()
            assert optimizer.pending == 0
        results.append([weight.item() for weight in weights])
    assert results[0] == results[1]


def test_compensation_moves_the_path_towards_the_undelayed_one():
    def final(delay, compensation):
        weight = scalar()
        optimizer = DelayedOptimizer(optim.SGD([weight], lr=0.1), delay, compensation=compensation)
        for _ in range(12):
            optimizer.zero_grad()
            nn.functional.softplus(-weight).backward()
            optimizer.step()
        optimizer.flush()
        return weight.item()

    assert abs(final(4, 1.0) - final(0, 0.0)) < 0.3 * abs(final(4, 0.0) - final(0, 0.0))


def test_reused_gradient_buffers_do_not_reach_the_queue():
    reused = train(*build(), range(10), set_to_none=False)
    assert torch.equal(reused, train(*build(), range(10)))


def test_closure_is_evaluated_once_and_its_gradient_is_left_in_place():
    weight = scalar()
    optimizer = DelayedOptimizer(optim.SGD([weight], lr=1.0), 1)

    def closure(slope):
        optimizer.zero_grad()
        (slope * weight).backward()
        return slope

    assert [optimizer.step(partial(closure, slope)) for slope in (2.0, 7.0)] == [2.0, 7.0]
    assert (weight.item(), weight.grad.item()) == (-2.0, 7.0)


def test_hooks_run_once_for_each_applied_gradient():
    model, optimizer = copy.deepcopy(build())
    calls = []
    optimizer.register_step_post_hook(lambda *_: calls.append("step"))
    optimizer.register_state_dict_pre_hook(lambda _: calls.append("save"))
    train(model, optimizer, range(5))
    optimizer.state_dict()
    assert calls == ["step", "step", "save"]


def test_a_gradient_scaler_queues_unscaled_gradients_and_skips_overflows():
    weight, scaler = nn.Parameter(torch.zeros(1)), torch.amp.GradScaler("cpu")
    optimizer = DelayedOptimizer(optim.SGD([weight], lr=1.0, fused=True), 1)
    for slope in (2.0, torch.inf, 3.0, 7.0):
        optimizer.zero_grad()
        scaler.scale(slope * weight).backward()
        scaler.step(optimizer)
        scaler.update()
    assert weight.item() == -5.0


def test_sparse_gradients():
    table = nn.Embedding(4, 2, sparse=True)
    before = table.weight.detach().clone()
    optimizer = DelayedOptimizer(optim.SparseAdam(table.parameters()), 2, compensation=0.1)
    for row in range(4):
        optimizer.zero_grad()
        table(torch.tensor([row])).sum().backward()
        optimizer.step()
    assert (table.weight != before).all(1).tolist() == [True, True, False, False]


def leaves(value):
    if type(value) in (dict, list):
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in leaves(item)]
    return [value]


@pytest.mark.parametrize(("compensation", "copies"), [(0.0, 1), (0.5, 2)])
def test_the_queue_is_delay_gradients_and_no_graph(compensation, copies):
    model, optimizer = build(compensation=compensation)
    size = len(train(model, optimizer, range(20)))
    state = optimizer.state_dict()
    assert sum(t.numel() for t in leaves(state["queue"])) == 3 * size * copies
    assert not any(t.requires_grad for t in leaves(state["queue"]))
    assert all(isinstance(x, torch.Tensor | int | float | str | None) for x in leaves(state))


def through_state_dict(model, optimizer, compensation):
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    file.seek(0)
    fresh = build(compensation=compensation)
    for target, state in zip(fresh, torch.load(file, weights_only=True), strict=True):
        target.load_state_dict(state)
    return fresh


@pytest.mark.parametrize("stop", [0, 2, 7])
@pytest.mark.parametrize("compensation", [0.0, 0.5])
@pytest.mark.parametrize("route", ["state_dict", "deepcopy", "pickle"])
def test_a_copy_goes_on_identically(route, compensation, stop):
    original = build(compensation=compensation)
    optim.lr_scheduler.ExponentialLR(original[1], 0.9)  # patches `step` on the instance
    train(*original, range(stop))
    if route == "state_dict":
        duplicate = through_state_dict(*original, compensation)
    else:
        duplicate = (
            pickle.loads(pickle.dumps(original)) if route == "pickle" else copy.deepcopy(original)
        )
    for _, optimizer in (original, duplicate):
        assert optimizer.param_groups is optimizer.optimizer.param_groups
        assert optimizer.state is optimizer.optimizer.state
        assert optimizer.param_groups[0]["betas"] == (0.9, 0.999)
        optimizer.param_groups[0]["lr"] = 0.05
    assert torch.equal(train(*duplicate, range(stop, 12)), train(*original, range(stop, 12)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.update(format=2), "format 2"),
        (lambda s: s.update(delay=4), "delay 4"),
        (lambda s: s.update(compensation=1.0), "compensation 1.0"),
        (lambda s: s.pop("queue"), "lacks queue"),
        (lambda s: s["queue"].append(s["queue"][0]), "longer than"),
        (lambda s: s["queue"][2].pop(), "3 parameters, not 4"),
        (lambda s: s["queue"][2].reverse(), "parameter 0 has shape"),
        (lambda s: s["optimizer"]["param_groups"].clear(), "number of parameter groups"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    other, (model, optimizer) = build(), build()
    train(*other, range(50, 55))
    state = other[1].state_dict()
    change(state)
    train(model, optimizer, range(5))
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(state)
    assert torch.equal(train(model, optimizer, range(5, 10)), train(*build(), range(10)))


@pytest.mark.parametrize("compensation", [0.0, 0.5])
def test_queued_gradients_do_not_revive_masked_weights(compensation):
    model, optimizer = build(compensation=compensation)
    train(model, optimizer, range(5))
    mask = torch.tensor([1, 0, 0, 1, 0, 1], dtype=torch.bool)
    apply_masks(model, {"0.weight": mask[:, None]}, optimizers=[optimizer])
    before = model[0].weight.detach().clone()
    train(model, optimizer, range(5, 10))
    assert not model[0].weight[~mask].any()
    assert (model[0].weight != before)[mask].all()


@pytest.mark.parametrize("compensation", [0.0, 0.5])
def test_removing_units_slices_the_queue(compensation):
    (model, optimizer), (whole, reference) = (build(compensation=compensation) for _ in range(2))
    train(model, optimizer, range(5))
    train(whole, reference, range(5))
    remove_units(
        model, "0", [1, 4], example_inputs=torch.ones(2, 3).double(), optimizers=[optimizer]
    )
    optimizer.flush()
    reference.flush()
    kept = [0, 2, 3, 5]
    torch.testing.assert_close(model[0].weight, whole[0].weight[kept], rtol=0, atol=1e-14)
    torch.testing.assert_close(model[2].weight, whole[2].weight[:, kept], rtol=0, atol=1e-14)
    before = parameters_to_vector(model.parameters())
    assert (train(model, optimizer, range(5)) != before).all()


def test_removing_units_behind_the_wrapper_is_reported():
    model, optimizer = build()
    train(model, optimizer, range(5))
    x = torch.ones(2, 3).double()
    remove_units(model, "0", [1], example_inputs=x, optimizers=[optimizer.optimizer])
    with pytest.raises(RuntimeError, match="DelayedOptimizer itself"):
        optimizer.flush()


def test_refusals():
    sgd = optim.SGD([scalar()])
    with pytest.raises(ValueError, match=r"LBFGS can't be delayed.*closure"):
        DelayedOptimizer(optim.LBFGS([scalar()]), 1)
    with pytest.raises(ValueError, match="delayed already"):
        DelayedOptimizer(DelayedOptimizer(sgd, 1), 1)
    with pytest.raises(TypeError, match="not a Linear"):
        DelayedOptimizer(nn.Linear(1, 1), 1)
    for delay in (-1, 1.5, True, "2", None):
        with pytest.raises(ValueError, match="delay must be a whole number"):
            DelayedOptimizer(sgd, delay)
    for compensation in (-1.0, float("nan"), float("inf")):
        with pytest.raises(ValueError, match="compensation"):
            DelayedOptimizer(sgd, 1, compensation=compensation)
