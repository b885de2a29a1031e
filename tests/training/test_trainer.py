import pytest
import torch
from toys import Toy, is_unchanged, networks, rollouts, snapshot

from sparsefly.agents import PPO, apply_masks, make_actor, make_critic, remove_units
from sparsefly.envs import make_env
from sparsefly.training import Trainer
from sparsefly.training.episodes import EpisodeTracker, Finished


def test_episode_totals_equal_a_loop_over_steps():
    env = Toy()
    collector, tracker = rollouts(env, networks(env)[0], steps=2), EpisodeTracker()
    found, returns, lengths, running = Finished(), [], [], [[] for _ in range(6)]
    for _ in range(8):
        found = found.plus(Finished(*tracker.add(batch := collector.collect()).get()))
        for rewards, row in zip(running, batch["next"], strict=True):
            for step in row:
                rewards.append(step["reward"].item())
                if step["done"]:
                    returns.append(sum(rewards))
                    lengths.append(len(rewards))
                    rewards.clear()
    assert found == pytest.approx((len(returns), sum(returns), sum(lengths), 0))


def test_a_nan_from_the_env_stops_training_before_the_agent_sees_it():
    class Broken(Toy):
        calls = 0

        def raw_step(self, action):
            entries, self.calls = super().raw_step(action), self.calls + 1
            if self.calls == 7:
                entries["reward"][4] = torch.nan
            return entries

    env = Broken()
    agent = PPO(*networks(env))
    loop = Trainer(agent, env, frames_per_batch=24).iterate(1000)
    next(loop)
    saved = snapshot(agent.actor)
    with pytest.raises(FloatingPointError, match=r"Broken .* reward in copy 4, .* step 6"):
        next(loop)
    assert is_unchanged(agent.actor, saved)


@pytest.mark.parametrize("collector", ["fast", "sync"])
def test_removing_units_mid_episode_equals_silencing_them(collector):
    env = Toy()
    actor = make_actor(env, hidden=(16,), memory="lstm", normalize=False)
    lstm, head = actor.network.layers[:2]
    torch.nn.init.normal_(head.weight)
    silent = torch.arange(16) % 2 == 0
    apply_masks(actor.network, {"layers.0.weight_hh_l0": ~silent, "layers.1.weight": ~silent})
    agent = PPO(actor, make_critic(env, hidden=(16,), memory="lstm"), learning_rate=0.0)
    original, batches, update = snapshot(actor), [], agent.update
    agent.update = lambda batch, progress: batches.append(batch) or update(batch, progress)
    trainer = Trainer(agent, env, frames_per_batch=12, collector=collector)
    for stats in trainer.iterate(48):
        if stats.iteration == 1:
            trainer.remove_units([8], critic=True)
        if stats.iteration == 2:
            assert stats.metrics["topology/kl"] == pytest.approx(0, abs=1e-6)
    assert lstm.hidden_size == 8

    wide = make_actor(env, hidden=(16,), memory="lstm", normalize=False)
    wide.load_state_dict(original)
    seen = torch.cat([b.select("observation", "is_init", "loc") for b in batches], 1).transpose(
        0, 1
    )
    outputs, _ = wide.network(seen["observation"], keep=(~seen["is_init"][..., 0]).float())
    torch.testing.assert_close(seen["loc"], outputs[..., :2])


def test_forgetting_the_optimiser_when_removing_units_is_explained():
    env = Toy()
    agent = PPO(*networks(env))
    remove_units(agent.actor.network, "layers.0", [1], example_inputs=torch.zeros(1, 1, 3))
    with pytest.raises(RuntimeError, match=r"optimizers=agent\.optimizers"):
        next(Trainer(agent, env, frames_per_batch=6).iterate(6))


def test_evaluation_records_the_plumes_240_flights_and_leaves_training_alone():
    env = make_env("plume", num_envs=4, seed=0)
    trainer = Trainer(PPO(make_actor(env), make_critic(env)), env, frames_per_batch=8)
    state, random = env.state.clone(), torch.get_rng_state()
    result = trainer.evaluate()
    assert [len(flight.states) - 1 for flight in result.flights] == result.lengths.tolist()
    assert result.successes.shape == (240,)
    assert torch.equal(env.state, state)
    assert torch.equal(torch.get_rng_state(), random)


def test_a_task_with_no_success_reports_none():
    env = make_env("CartPole-v1", num_envs=4, seed=0)
    trainer = Trainer(PPO(make_actor(env), make_critic(env)), env, frames_per_batch=256)
    stats = next(trainer.iterate(1))
    assert stats.success is None
    assert stats.episode_return == stats.episode_length
    assert trainer.evaluate(episodes=3).success_rate is None
