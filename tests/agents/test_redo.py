"""ReDo renews dormant units, and nothing else."""

import pytest
import torch
from run_cases import BATCH, assert_identical, small_trainer
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import IndependentNormal, ProbabilisticActor
from toys import Toy, is_unchanged, later_batch, snapshot

from sparsefly.agents import PPO, TRPO, ReDo, apply_masks, make_actor, make_critic
from sparsefly.agents.networks import adapter
from sparsefly.envs import make_env

RELU = {"hidden": (8, 8), "activation": "relu"}


def updated(actor, critic=None, env=None, **options):
    env = env or Toy()
    agent = PPO(actor, critic or make_critic(env, **RELU), epochs=1, **options)
    agent.update(later_batch(env, actor))
    return agent


@torch.no_grad()
def kill(layer, units):
    """The others fire on every input."""
    layer.weight.abs_()
    layer.bias.fill_(30.0)
    layer.bias[units] = -1e4


def recycled(agent, **options):
    (schedule := ReDo(threshold=0.0, **options)).prepare(agent)
    return schedule.apply(agent, 0.0, 0.1).counts


@torch.no_grad()
def outputs(agent):
    return adapter.log_prob(agent.actor, agent.latest), agent.value(agent.latest)


@pytest.mark.parametrize("delay", [0, 2])
def test_dead_units_get_new_weights_and_moments_within_their_masks(delay):
    agent = updated(make_actor(Toy(), sparsity=0.3, allocation="uniform", **RELU), delay=delay)
    first, _, second, _, last, _ = agent.actor.network.layers
    wiring = first.weight_mask.clone()
    wiring[1], wiring[4] = torch.tensor([True, False, True]), False
    apply_masks(first, {"weight": wiring}, optimizers=agent.optimizers)
    kill(first, [1, 4])
    kill(second, [2])
    old, before, state = snapshot(agent.actor.network), outputs(agent), agent.optimizer.state
    moments = {name: value.clone() for name, value in state[second.weight].items()}
    critic = snapshot(agent.critic)

    assert recycled(agent) == {"actor_recycled_units": 2}
    torch.testing.assert_close(outputs(agent), before)
    assert_identical(snapshot(agent.critic), critic)
    new = snapshot(agent.actor.network)
    touched = {key: torch.zeros_like(value, dtype=torch.bool) for key, value in old.items()}
    touched["layers.0.weight"][1] = touched["layers.0.bias"][1] = True
    touched["layers.2.weight"][2] = touched["layers.2.weight"][:, 1] = True
    touched["layers.2.bias"][2] = touched["layers.4.weight"][:, 2] = True
    for key, where in touched.items():
        assert new[key][~where].equal(old[key][~where]), key
    assert (new["layers.0.weight"][1] != 0).equal(wiring[1])
    assert not torch.cat([first.bias[1:2], second.weight[:, 1], last.weight[:, 2]]).any()

    where, active = touched["layers.2.weight"], second.weight_mask
    now = state[second.weight]
    assert now["exp_avg"].equal(moments["exp_avg"] * ~where)
    assert now["exp_avg_sq"][~where].equal(moments["exp_avg_sq"][~where])
    assert not now["exp_avg_sq"][where & ~active].any()
    usual = moments["exp_avg_sq"][active & ~where].mean().item()
    assert now["exp_avg_sq"][where & active].tolist() == pytest.approx(
        [usual] * int((where & active).sum()), rel=0.3
    )


def test_new_weights_are_as_large_as_a_new_networks():
    options = {"hidden": (100, 60), "activation": "relu", "sparsity": 0.7}
    agent = updated(make_actor(Toy(), **options), learning_rate=0.0)
    layer = agent.actor.network.layers[2]
    size = layer.weight[:50].norm().item()
    kill(layer, list(range(50)))
    recycled(agent, layers=["layers.2"])
    assert layer.weight[:50].norm().item() == pytest.approx(size, rel=0.1)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.mean, self.spread = nn.Linear(3, 6), nn.Linear(6, 2), nn.Linear(6, 2)

    def forward(self, x):
        features = self.body(x).relu()
        return self.mean(features), self.spread(features).sigmoid() + 0.1


def own_actor():
    module = TensorDictModule(network := TwoHeads(), ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(module, ["loc", "scale"], distribution_class=IndependentNormal)
    return actor, network.body, None


def with_a_body(env=None, **options):
    actor = make_actor(env or Toy(), hidden=(4,), activation="relu", **options)
    return actor, next(m for m in actor.modules() if isinstance(m, nn.Linear | nn.Conv1d)), env


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        own_actor,
        lambda: with_a_body(body=nn.Sequential(nn.Linear(3, 5), nn.ReLU()), memory="gru"),
        lambda: with_a_body(make_env("fixation", num_envs=2), channels=(3,)),
    ],
)
@pytest.mark.parametrize("dead", [[0, 2], slice(None)])
def test_other_layers_are_followed_to_whatever_reads_them(make, dead):
    actor, layer, env = make()
    agent = updated(actor, env=env)
    kill(layer, dead)
    before = outputs(agent)
    assert recycled(agent)["actor_recycled_units"] >= 2
    assert not layer.bias[dead].any()
    torch.testing.assert_close(outputs(agent), before)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [PPO, TRPO])
def test_recycled_units_learn_again(algorithm):
    found = []
    for schedules in ([], [ReDo(critic=True, end=0.3)]):
        trainer = small_trainer(agent=algorithm, critic=RELU, schedules=schedules, backend="eager")
        layers = trainer.agent.critic.network.layers
        layers[2].bias.data[:4], layers[2].bias.data[4:] = -100.0, 2.0
        layers[4].weight.data[:, :4] = 0.0
        *_, stats = trainer.iterate(4 * BATCH)
        found.append(
            (stats.metrics["dormant/critic.layers.2"], int(layers[4].weight.count_nonzero()))
        )
    assert (found[0], found[1][1]) == ((0.5, 4), 8)
    assert found[1][0] <= 0.25


def test_units_that_a_frozen_layer_reads_are_left_alone():
    agent = updated(make_actor(Toy(), **RELU))
    kill(agent.actor.network.layers[2], [0])
    agent.actor.network.layers[4].requires_grad_(False)
    saved = snapshot(agent.actor)
    assert recycled(agent, layers=["layers.2"]) == {"actor_recycled_units": 0}
    assert is_unchanged(agent.actor, saved)


def test_what_cannot_be_recycled_is_refused_at_the_start():
    with pytest.raises(ValueError, match="The actor has none"):
        small_trainer(actor={"hidden": (8,), "memory": "lstm"}, schedules=[ReDo()])
    with pytest.raises(ValueError, match=r"The actor has layers\.0, layers\.2"):
        small_trainer(schedules=[ReDo(layers=["layers.4"])])
    body = nn.Sequential(nn.Linear(14, 5), nn.LayerNorm(5))
    trainer = small_trainer(actor={"body": body}, schedules=[ReDo(interval=0.5)], backend="eager")
    with pytest.raises(ValueError, match=r"can't follow the units of 'layers\.0\.0'"):
        next(trainer.iterate(100 * BATCH))
