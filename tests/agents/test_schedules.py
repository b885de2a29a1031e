import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from toys import Toy, networks

from sparsefly.agents import (
    PPO,
    SET,
    TRPO,
    GradualPruning,
    RigL,
    UnitPruning,
    apply_masks,
    count_weights,
    make_actor,
    make_critic,
)
from sparsefly.agents.masks.census import count_by_layer
from sparsefly.agents.masks.pruning import (
    cubic_sparsity,
    dense_gradients,
    prune_by_magnitude,
    rewire,
)
from sparsefly.training import Trainer


def small_model():
    return nn.Sequential(nn.Linear(7, 11), nn.Tanh(), nn.Linear(11, 13), nn.Linear(13, 2))


def test_cubic_check_values():
    found = [cubic_sparsity(0.9, p) for p in (0, 0.25, 0.5, 0.75, 1)]
    assert found == pytest.approx([0, 0.5203, 0.7875, 0.8859, 0.9], abs=1e-4)


@given(st.floats(0.01, 0.98), st.sampled_from(["erk", "uniform", "global"]))
def test_gradual_pruning_keeps_the_largest_and_ends_exactly(final, scope):
    model = small_model()
    start = [model[i].weight.detach().abs().clone() for i in (0, 2, 3)]
    for progress in torch.linspace(0, 1, 25).tolist():
        prune_by_magnitude(model, cubic_sparsity(final, progress), scope, final=final)
    assert count_weights(model).active == round((1 - final) * 246)
    groups = [
        (w.flatten(), model[i].weight_mask.flatten()) for w, i in zip(start, (0, 2, 3), strict=True)
    ]
    if scope == "global":
        groups = [tuple(map(torch.cat, zip(*groups, strict=True)))]
    for size, mask in groups:
        assert (size[mask][:, None] >= size[~mask]).all()


@given(st.floats(0.05, 0.95), st.floats(0, 1))
def test_rewiring_never_changes_a_count_though_new_zeros_tie(sparsity, fraction):
    model = small_model()
    apply_masks(model, sparsity=sparsity)
    counts = count_by_layer(model)
    for score in (torch.rand_like, torch.zeros_like, torch.rand_like):
        rewire(model, fraction, score)
        assert count_by_layer(model) == counts


def test_rigl_grows_by_the_gradient_that_the_mask_hides():
    layer, x = apply_masks(nn.Linear(10, 4), {"weight": torch.arange(10) < 5}), torch.randn(9, 10)
    optimizer = torch.optim.Adam(layer.parameters(), 0.01)
    for _ in range(200):
        optimizer.zero_grad()
        layer(torch.randn(9, 10)).sub(1).square().sum().backward()
        optimizer.step()
    before, sizes = layer.weight_mask.clone(), layer.weight.detach().abs().clone()
    exact = 2 * (layer(x).detach() - 1).T @ x
    gradients = dense_gradients(layer, lambda: layer(x).sub(1).square().sum())
    torch.testing.assert_close(gradients[layer.weight], exact)

    assert rewire(layer, 0.25, lambda weight: gradients[weight].abs(), [optimizer]) == 5
    grown, dropped = layer.weight_mask & ~before, before & ~layer.weight_mask
    assert exact.abs()[grown].min() == exact.abs()[~before].topk(5).values.min()
    assert sizes[dropped].max() == sizes[before].topk(5, largest=False).values.max()
    assert not layer.weight[grown].any()
    assert not optimizer.state[layer.weight]["exp_avg"][grown].any()

    typical = optimizer.state[layer.weight]["exp_avg_sq"][before & ~dropped].mean().sqrt()
    layer.weight.grad = typical.expand(4, 10).clone()
    optimizer.step()
    assert layer.weight[grown].abs().max() < 0.01  # within the learning rate


def test_pruning_follows_its_window_and_reports_each_change():
    env = Toy()
    agent = PPO(*networks(env))
    schedule = GradualPruning(0.8, start=0.2, end=0.6, critic=True)
    history = list(Trainer(agent, env, frames_per_batch=24, schedules=[schedule]).iterate(240))
    wanted = [cubic_sparsity(0.8, (tenth / 10 - 0.2) / 0.4) for tenth in range(1, 11)]
    assert [stats.actor_sparsity for stats in history] == pytest.approx(wanted, abs=0.02)
    assert count_weights(agent.critic).sparsity == pytest.approx(0.8, abs=0.01)
    logged = history[3].metrics
    assert logged["topology/kl"] > 0
    assert logged["topology/pruned_weights"] > 0
    assert {"sparsity/actor.layers.0.weight", "topology/actor_disconnected_units"} < set(logged)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (lambda: GradualPruning(1.0), r"\[0, 1\)"),
        (lambda: GradualPruning(start=0.9, end=0.2), "end must be"),
        (lambda: GradualPruning(scope="layer"), "one of erk, uniform, global"),
        (SET, "the actor is dense"),
        (lambda: RigL(fraction=2), "fraction must be"),
        (lambda: UnitPruning((8, 3)), r"\[6, 5\] can't shrink to \[8, 3\]"),
        (lambda: UnitPruning((0, 3)), "hidden must be .* at least 1"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused(schedule, message):
    env = Toy()
    with pytest.raises(ValueError, match=message):
        Trainer(PPO(*networks(env)), env, frames_per_batch=6, schedules=[schedule()])


def test_shrinking_that_lowers_the_sparsity_says_so():
    env = Toy()
    agent = PPO(make_actor(env, sparsity=0.9), make_critic(env))
    trainer = Trainer(agent, env, frames_per_batch=12)
    with pytest.warns(UserWarning, match="lowered the actor's sparsity"):
        trainer.remove_units([8, 8], by="magnitude")
    assert len(trainer.warnings) == 1


@pytest.mark.parametrize("algorithm", [PPO, TRPO])
@pytest.mark.parametrize("critic", [False, True])
def test_a_rate_follows_the_density_of_the_weights_that_it_trains(algorithm, critic):
    env = Toy(8)
    agent = algorithm(make_actor(env), make_critic(env), learning_rate=1e-3)
    schedule = GradualPruning(0.75, start=0.1, end=0.6, critic=critic, rate_exponent=0.5)
    list(Trainer(agent, env, frames_per_batch=32, schedules=[schedule]).iterate(160))
    counts = [count_weights(m) for m in (agent.critic, agent.actor)[: 1 + (algorithm is PPO)]]
    density = sum(each.active for each in counts) / sum(each.total for each in counts)
    assert agent.optimizers[0].param_groups[0]["lr"] == pytest.approx(1e-3 * 0.2 / density**0.5)
