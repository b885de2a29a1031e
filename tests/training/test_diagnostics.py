"""Diagnostics agree with independent counts, and leave training alone."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from run_cases import BATCH, assert_identical, local_run, skip_pictures, small_trainer, train
from tensordict import TensorDict
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from toys import Adapting, Toy, own_networks

from sparsefly.agents import (
    PPO,
    SET,
    TRPO,
    Agent,
    Fisher,
    GradualPruning,
    OnlineActorCritic,
    RigL,
    UnitPruning,
    apply_masks,
    make_actor,
    make_connectome_actor,
    make_critic,
)
from sparsefly.agents.activity import effective_rank
from sparsefly.envs import make_env
from sparsefly.training import Trainer, read_metrics


def eager(**settings):
    return small_trainer(backend="eager", **settings)


def first_metrics(actor, critic, env):
    agent = PPO(actor, critic, epochs=1, learning_rate=0.0)
    trainer = Trainer(agent, env, frames_per_batch=24, backend="eager")
    return next(trainer.iterate(24)).metrics, agent.latest


def active(model):
    weights = {k: v for k, v in model.state_dict().items() if k.endswith("weight")}
    masks = (model.state_dict().get(f"{k}_mask", torch.ones_like(v)) for k, v in weights.items())
    return sum(int(mask.sum()) for mask in masks)


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 12))
def test_effective_rank_follows_its_definition(rows, units, rank):
    chance = np.random.default_rng(rows * units + rank)
    features = chance.normal(size=(rows, rank)) @ chance.normal(size=(rank, units))
    values = np.linalg.svd(features, compute_uv=False)
    expected = next(k for k in range(13) if values[:k].sum() >= 0.99 * values.sum())
    assert effective_rank(torch.tensor(features)) == expected


def test_dormant_units_rank_and_density_are_those_of_a_network_built_to_have_them():
    env, options = Toy(), {"hidden": (8, 10), "activation": "relu", "normalize": False}
    actor, critic = make_actor(env, **options), make_critic(env, **options)
    with torch.no_grad():
        for layer in (*actor.network.layers[:3:2], *critic.network.layers[:3:2]):
            layer.bias.fill_(20.0)
            layer.weight.abs_()
        actor.network.layers[0].bias[:2] = -99.0
        critic.network.layers[2].bias[1:] = -1e4
    apply_masks(critic.network, {"layers.0.weight": [1, 0, 0]})
    metrics, _ = first_metrics(actor, critic, env)
    expected = {"actor.layers.0": 0.25, "actor.layers.2": 0, "actor": 2 / 18}
    expected |= {"critic.layers.0": 0, "critic.layers.2": 0.9, "critic": 0.5}
    assert {k[8:]: v for k, v in metrics.items() if k.startswith("dormant/")} == expected
    assert metrics["effective_rank/critic"] == 1
    assert metrics["density/critic.layers.0.weight"] == pytest.approx(1 / 3)
    assert metrics["density/actor.layers.0.weight"] == 1


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        return self.layer(self.layer(x).relu()).relu()


def built_in(env=None, **options):
    env = env or Toy()
    return make_actor(env, hidden=(6, 5), **options), make_critic(env, hidden=(4,)), env


@pytest.mark.parametrize(
    ("make", "hidden"),
    [
        (built_in, 2),
        (lambda: built_in(memory="gru", memory_layers=2), 2),
        (lambda: built_in(memory=Adapting), 2),
        (lambda: built_in(body=Twice()), 3),
        (lambda: built_in(make_env("fixation", num_envs=2), channels=(2, 3)), 4),
        (lambda: (*own_networks(recurrent=False), Toy()), 1),
    ],
)
def test_inference_flops_are_those_that_torch_counts(make, hidden):
    actor, critic, env = make()
    metrics, rollout = first_metrics(actor, critic, env)
    for role, model in (("actor", actor), ("critic", critic)):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            model(TensorDict(observation=rollout["observation"][:1, 0], batch_size=[1]))
        assert metrics[f"flops/{role}_inference"] == counter.get_total_flops()
        assert metrics[f"effective_rank/{role}"] >= 1
    assert sum(name.startswith("dormant/actor.") for name in metrics) == hidden


def test_a_connectomes_synapses_count_once_for_each_of_its_steps():
    actor = make_connectome_actor(env := Toy(), form="recurrent", steps=3)
    metrics, _ = first_metrics(actor, make_critic(env), env)
    _, encoder, _, *_ = layers = actor.network.layers
    edges = len(layers[2].synapses.values)
    dense = encoder.weight.numel() + layers[3].weight.numel()
    assert metrics["flops/actor_inference"] == 2 * (dense + 3 * edges)


@pytest.mark.parametrize(
    ("agent", "options"),
    [
        (PPO, {"epochs": 3}),
        (PPO, {"epochs": 3, "recompute_advantages": True, "lag": 1}),
        (PPO, {"epochs": 9, "max_kl": 1e-4, "learning_rate": 0.003, "minibatch_size": 8}),
        (OnlineActorCritic, {}),
    ],
)
def test_training_flops_are_those_of_the_passes_that_are_made(agent, options):
    env = make_env("hover", num_envs=4, seed=0, pulses=0)
    sparse = {"actor": {"sparsity": 0.5}, "critic": {"sparsity": 0.8}}
    trainer = eager(task=env, agent=agent, options=options, diagnostics_every=0, **sparse)
    agent, update, total, hooks = trainer.agent, trainer.agent.update, 0, []

    def watched(batch, progress):
        nonlocal total
        total += 2 * active(agent.actor) * batch.numel()  # collection
        seen = []
        for model in (agent.actor, agent.critic):

            def see(layer, inputs, output, model=model):
                seen.append(2 * active(model) * len(output) * (3 if output.requires_grad else 1))

            hooks.append(model.network.layers[0].register_forward_hook(see))
        report = update(batch, progress)
        while hooks:
            hooks.pop().remove()
        was_stopped = "max_kl" in options and report["gradient_steps"] < 36
        total += sum(seen[:-2] if was_stopped else seen)  # that minibatch takes no step
        return report

    agent.update = watched
    steps = [
        (stats.metrics["flops/training"], total, stats.metrics.get("agent/gradient_steps"))
        for stats in trainer.iterate(2 * BATCH)
    ]
    assert [found for found, *_ in steps] == [expected for _, expected, _ in steps]
    assert "max_kl" not in options or steps[0][2] < 36


def count_products(monkeypatch):
    products, times = [], Fisher.__matmul__
    monkeypatch.setattr(Fisher, "__matmul__", lambda *args: products.append(1) or times(*args))
    return products


def test_trpo_pays_for_its_fisher_products_and_its_line_search(monkeypatch):
    products = count_products(monkeypatch)
    options = {"cg_steps": 7, "fisher_fraction": 0.5, "critic_epochs": 2, "max_kl": 50.0}
    trainer = eager(agent=TRPO, options=options, actor={"sparsity": 0.5})
    metrics = next(trainer.iterate(BATCH)).metrics
    assert metrics["agent/backtracks"] > 0
    actor = 1 + 3 + 0.5 * (1 + 4 * len(products)) + 1 + metrics["agent/backtracks"]
    expected = actor * BATCH * active(trainer.agent.actor)
    expected += (BATCH + 4 + 2 * 3 * BATCH) * active(trainer.agent.critic)
    assert metrics["flops/training"] == 2 * expected


@pytest.mark.slow
def test_schedules_pay_for_their_passes(monkeypatch):
    def flops(*schedules):
        trainer = eager(actor={"sparsity": 0.5}, schedules=schedules)
        return next(trainer.iterate(4 * BATCH)).metrics["flops/training"]

    dense = 2 * (14 * 8 + 8 * 8 + 8 * 4) * BATCH
    plain, sparse, at_once = flops(), dense / 2, {"start": 0.1, "end": 0.1}
    assert flops(SET()) == flops(GradualPruning(**at_once)) == plain
    assert flops(RigL()) - plain == 2 * sparse + dense
    assert flops(GradualPruning(by="fisher", **at_once)) - plain == (1 + 2 * 32) * sparse
    products = count_products(monkeypatch)
    monkeypatch.setattr("sparsefly.agents.natural.refit._NEGLIGIBLE_KL", 0.0)
    passes = (flops(GradualPruning(refit=True, **at_once)) - plain) / sparse
    assert 0 < 4 * len(products) < passes < 4.4 * len(products)


def test_turnover_is_the_share_of_active_weights_that_left():
    sparse = {"sparsity": 0.6}
    trainer = eager(actor=sparse, critic=sparse, schedules=[SET(critic=True)])
    layers = {role: getattr(trainer.agent, role).network.layers[2] for role in ("actor", "critic")}
    old = {role: set(map(tuple, x.weight_mask.nonzero().tolist())) for role, x in layers.items()}
    metrics = next(trainer.iterate(4 * BATCH)).metrics
    for role, layer in layers.items():
        gone = old[role] - set(map(tuple, layer.weight_mask.nonzero().tolist()))
        assert metrics[f"turnover/{role}.layers.2.weight"] == len(gone) / len(old[role]) > 0


@pytest.mark.parametrize("memory", [None, pytest.param("lstm", marks=pytest.mark.slow)])
def test_diagnostics_come_when_due_and_leave_training_bit_identical(memory):
    states, due, own = [], [], {"memory": memory}
    for every in (0, 80):
        schedules = [GradualPruning(0.6, critic=True), UnitPruning((6, 5))]
        trainer = small_trainer(actor=own, critic=own, schedules=schedules, diagnostics_every=every)
        loop = trainer.iterate(6 * BATCH)
        due.append([stats.iteration for stats in loop if "dormant/critic" in stats.metrics])
        states.append(trainer.state_dict() | {"seconds": 0, "notes": trainer.backend_notes})
    assert due == [[], [1, 3, 5, 6]]
    assert_identical(*states)


def test_a_mask_from_the_loop_body_is_counted_from_the_next_iteration():
    trainer, totals = eager(), [0.0]
    for stats in trainer.iterate(3 * BATCH):
        totals.append(stats.metrics["flops/training"])
        if stats.iteration == 1:
            apply_masks(trainer.agent.actor.network, {"layers.2.weight": torch.eye(8)})
    first, second, third = np.diff(totals)
    assert (first - second, second) == (2 * 56 * (1 + 3) * BATCH, third)


def test_flops_survive_a_resume_and_reach_the_summary(tmp_path, monkeypatch):
    skip_pictures(monkeypatch)
    train(local_run(eager(), tmp_path), 2)
    summary = train(local_run(trainer := eager(), tmp_path, resume=True), 3).summary
    logged = [row["flops/training"] for row in read_metrics(tmp_path)]
    assert logged == [count * logged[0] for count in (1, 2, 3)]
    assert summary["training_flops"] == logged[-1]
    assert summary["critic_inference_flops"] == 2 * active(trainer.agent.critic)

    older = {key: value for key, value in trainer.state_dict().items() if key != "flops"}
    trainer.load_state_dict(older)
    assert "flops/training" not in next(trainer.iterate(4 * BATCH)).metrics


def test_what_cannot_be_measured_is_left_out():
    class Idle(Agent):
        def update(self, batch, progress=0.0):
            self.read(batch)

    class Fussy(nn.Linear):
        def register_forward_hook(self, hook):
            raise RuntimeError("no hooks")

    agent = Idle(make_actor(env := Toy()), nn.Sequential(nn.Linear(3, 4), Fussy(4, 1)))
    metrics = next(Trainer(agent, env, frames_per_batch=24, backend="eager").iterate(24)).metrics
    assert {"dormant/actor", "flops/critic_inference"} <= metrics.keys()
    assert not {"dormant/critic", "flops/training"} & metrics.keys()
