"""Objects that the release pickled whole give the same outputs, and can still be trained."""

import copy

import pytest
import torch
from release import probes
from release.probes import ACTORS, ROUNDING, TASKS
from torch.testing import assert_close

from sparsefly import agents
from sparsefly.envs import make_env
from sparsefly.training import Run, Trainer, load_policy


def load(name):
    return torch.load(f"pickles/{name}.pt", weights_only=False)  # written by record.py


def shape_in(env):
    return env.observation_spec["observation"].shape[len(env.batch_size) :]


def test_a_masked_model_gives_the_same_outputs_and_gradients(expected):
    model = load("user_model")
    torch.save(model, "pickles/again.pt")
    for each in (model, copy.deepcopy(model), load("again")):
        assert_close(probes.user_model_outputs(each), expected["pickles"]["user_model"], **ROUNDING)


def test_a_masked_model_takes_a_new_mask(expected):
    model = load("user_model")
    active, total = agents.count_weights(model)
    lost = int(model["linear"].weight_mask.sum())
    agents.apply_masks(model, {"linear.weight": torch.zeros(5, 6)})
    assert agents.count_weights(model) == (active - lost, total)
    assert_close(model["linear"](probes.wave(6)), model["linear"].bias)


@pytest.mark.parametrize("name", ACTORS)
def test_an_actor_and_its_critic_give_the_same_outputs(name, expected):
    (task, build), old = ACTORS[name], expected["pickles"][name]
    env = probes.small_env(task)
    assert_close([probes.outputs(each, shape_in(env)) for each in load(name)], old, **ROUNDING)

    fresh = build(env)
    fresh.load_state_dict(torch.load(f"pickles/{name}_state.pt"))
    assert_close(probes.outputs(fresh, shape_in(env)), old[0], **ROUNDING)


@pytest.mark.parametrize(
    "algorithm", [agents.PPO, pytest.param(agents.TRPO, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", ACTORS)
def test_an_actor_trains_as_a_new_one_with_its_weights_does(name, algorithm, expected):
    (task, build), (actor, critic) = ACTORS[name], load(name)
    fresh, before = build(probes.small_env(task)), probes.weights(actor)
    fresh.load_state_dict(actor.state_dict())
    for each in (fresh, actor):
        env, agent = probes.small_env(task), algorithm(each, copy.deepcopy(critic))
        torch.manual_seed(0)
        list(Trainer(agent, env, frames_per_batch=16).iterate(32))
    after = probes.weights(actor)
    assert_close(after, probes.weights(fresh), **ROUNDING)
    assert max((after[key] - before[key]).abs().max() for key in after) > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gaussian", "lstm", "convolutional", "recurrent_connectome"])
def test_an_actor_is_pruned_in_a_run_and_saved_to_load_without_code(name, expected):
    env, (actor, critic) = probes.small_env(ACTORS[name][0]), load(name)
    schedules = [agents.GradualPruning(0.7)] if "connectome" not in name else []
    trainer = Trainer(agents.PPO(actor, critic), env, frames_per_batch=16, schedules=schedules)
    with Run(trainer, "run", tracking=False, eval_episodes=0) as run:
        list(run.iterate(64))
    assert not schedules or run.summary["actor_sparsity"] == pytest.approx(0.7, abs=0.02)
    found, wanted = (probes.outputs(each, shape_in(env)) for each in (load_policy("run"), actor))
    assert_close(found, wanted)


def test_a_lesioned_actor_keeps_its_lesion(expected):
    actor = load("lesioned")
    assert agents.lesioned_ids(actor).tolist() == [4, 5, 6, 7]
    assert_close(probes.outputs(actor, (14,)), expected["pickles"]["lesioned"], **ROUNDING)


def test_a_trpo_loss_gives_the_same_value(expected):
    assert_close(probes.surrogate(load("trpo_loss")), expected["pickles"]["trpo_loss"], **ROUNDING)


@pytest.mark.parametrize("task", [*TASKS, "CartPole-v1"])
def test_an_env_goes_on_with_its_episodes(task, expected):
    assert_close(probes.go_on(*load(task)), expected["pickles"][task], **ROUNDING)


@pytest.mark.parametrize("task", TASKS)
def test_an_envs_state_loads_into_a_new_one(task, expected):
    env, (state, step) = make_env(task, num_envs=2, seed=9), load(f"{task}_state")
    env.load_state_dict(state)
    assert_close(probes.go_on(env, step), expected["pickles"][task], **ROUNDING)


@pytest.mark.slow
@pytest.mark.parametrize("task", [*TASKS, "CartPole-v1"])
def test_an_env_serves_a_trainer(task, expected):
    env, _ = load(task)
    agent = agents.PPO(agents.make_actor(env, hidden=(4,)), agents.make_critic(env, hidden=(4,)))
    trainer = Trainer(agent, env, frames_per_batch=16)
    assert [stats.frames for stats in trainer.iterate(32)] == [16, 32]
    new = Trainer(agent, probes.small_env(task), frames_per_batch=16)
    assert_close(trainer.evaluate(episodes=2).returns, new.evaluate(episodes=2).returns)


def test_queued_gradients_and_open_tickets_are_still_applied(expected):
    found = probes.finish_late_learning(*load("late_learning"))
    assert_close(found, expected["pickles"]["late_learning"], **ROUNDING)
