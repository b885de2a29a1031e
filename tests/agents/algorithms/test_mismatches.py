"""Parts that do not fit are refused before a kernel, which checks no bounds, can see them."""

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.nn.utils import prune
from torchrl.collectors.utils import split_trajectories
from torchrl.envs import GymEnv
from torchrl.modules import LSTMModule
from toys import Toy, later_batch, networks, snapshot

from sparsefly.agents import PPO, TRPO, RigL, apply_masks, count_weights, make_actor, make_critic
from sparsefly.agents.masks.pruning import prune_by_magnitude
from sparsefly.envs import make_env
from sparsefly.training import Trainer


@pytest.mark.parametrize("options", [{}, {"memory": "lstm", "normalize": False}], ids=str)
def test_an_actor_for_another_env(options):
    env = make_env("plume")
    agent = PPO(make_actor(env, **options), make_critic(env))
    with pytest.raises(ValueError, match=r"observations of shape \(9,\), not \(3,\)"):
        next(Trainer(agent, Toy(), frames_per_batch=6).iterate(6))


@pytest.mark.parametrize("memory", [None, "lstm"])
def test_layers_that_do_not_fit_together(memory):
    actor, _ = networks(Toy(), memory=memory)
    actor.network.layers.insert(0, nn.Linear(3, 7))
    with pytest.raises(RuntimeError, match="6x7 and 3x"):
        later_batch(Toy(), actor)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda b: b.reshape(-1), "no `done` between"), (split_trajectories, "padded")],
)
def test_a_batch_whose_last_axis_is_not_plain_time(spoil, message):
    agent = PPO(*networks(Toy()))
    with pytest.raises(ValueError, match=message):
        agent.update(spoil(later_batch(Toy(), agent.actor)))


def test_critics_that_would_be_silently_wrong():
    actor, _ = networks(Toy(), memory="lstm")
    head = TensorDictModule(nn.Linear(2, 1), ["loc"], ["state_value"])
    with pytest.raises(ValueError, match="reads 'loc', which the env does not give"):
        PPO(actor, head).update(later_batch(Toy(), actor))
    same_keys = TensorDictSequential(LSTMModule(3, 2, in_key="observation", out_key="loc"), head)
    with pytest.raises(ValueError, match="both keep a memory"):
        PPO(actor, same_keys)


def test_a_nan_in_one_batch_does_no_lasting_harm():
    actor, critic = networks(Toy(), memory="lstm")
    batch = later_batch(Toy(), actor)
    broken, before = batch.clone(), [p.clone() for p in actor.parameters()]
    broken["observation"][:, -1] = torch.nan
    with pytest.raises(FloatingPointError, match="not applied"):
        PPO(actor, critic).update(broken)
    assert all(map(torch.equal, actor.parameters(), before))
    agent = TRPO(actor, critic)
    assert not agent.update(broken)["accepted"]
    assert agent.update(batch)["accepted"]


def test_pruning_what_is_already_sparse_revives_nothing_and_ends_exactly():
    actor = make_actor(Toy(), sparsity=0.8, allocation="uniform")
    before = snapshot(actor.network.layers[2])["weight_mask"]
    prune.random_unstructured(actor.network.layers[2], "weight", 0.1)
    after = apply_masks(actor).network.layers[2].weight_mask
    assert after.sum() < before.sum()
    assert not (after & ~before).any()
    prune_by_magnitude(actor, 0.9, "erk")
    assert count_weights(actor).active == round(0.1 * count_weights(actor).total)


def test_rewiring_leaves_a_frozen_layer_alone():
    env = Toy()
    actor, critic = networks(env, sparsity=0.5)
    frozen = actor.network.layers[0].requires_grad_(False)
    before = frozen.weight_mask.clone()
    stats = next(
        Trainer(PPO(actor, critic), env, frames_per_batch=24, schedules=[RigL()]).iterate(240)
    )
    assert stats.metrics["topology/rewired_weights"] > 0
    assert torch.equal(frozen.weight_mask, before)


def test_evaluating_on_the_training_env_starts_new_episodes():
    env = GymEnv("CartPole-v1")
    agent, batches = PPO(make_actor(env), make_critic(env)), []
    agent.update = lambda batch, progress: batches.append(batch) or {}
    trainer = Trainer(agent, env, frames_per_batch=4)
    for _ in trainer.iterate(12):
        trainer.evaluate(episodes=1)
    for batch in batches:
        position, velocity = batch["observation"][:, :2].T
        torch.testing.assert_close(batch["next", "observation"][:, 0], position + 0.02 * velocity)
    assert not torch.equal(batches[1]["observation"][0], batches[2]["observation"][0])
