import copy

import pytest
import torch
from tensordict import lazy_stack
from torch import nn
from toys import Toy, is_unchanged, later_batch, networks, own_networks, rollouts, snapshot

from sparsefly.agents import PPO, TRPO, OnlineActorCritic, make_actor, make_critic
from sparsefly.training import Trainer


def test_the_kl_stop_clipping_and_decay():
    env = Toy(30)
    actor, critic = networks(env)
    batch = later_batch(env, actor)

    def update(progress=0.0, **settings):
        agent = PPO(*copy.deepcopy((actor, critic)), epochs=10, learning_rate=0.02, **settings)
        return agent, agent.update(batch, progress)

    assert update()[1]["gradient_steps"] == 40
    assert 1 <= update(max_kl=0.005)[1]["gradient_steps"] < 20
    assert update(0.75)[1]["learning_rate"] == pytest.approx(0.005)
    agent, _ = update(max_grad_norm=0.01)
    applied = [p.grad for p in agent.optimizers[0].param_groups[0]["params"]]
    assert nn.utils.get_total_norm(applied).item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("scales", [(1.0, 1000.0), (1e-2, 1e-4)])
def test_learning_does_not_depend_on_the_scale_of_rewards(scales):
    env = Toy()
    actor, critic = networks(env)
    if max(scales) > 1:  # small rewards must stand out even from an untrained critic's errors
        nn.init.zeros_(critic.network.layers[-1].weight)
    batch, trained = later_batch(env, actor), []
    for scale in scales:
        torch.manual_seed(1)
        agent = PPO(*copy.deepcopy((actor, critic)))
        for _ in range(2):
            agent.update(batch.clone().set(("next", "reward"), scale * batch["next", "reward"]))
        trained.append([*agent.critic.parameters(), agent.return_scale / scale])
    torch.testing.assert_close(*trained, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("algorithm", [PPO, TRPO])
def test_forced_steps_do_not_reach_the_policy(algorithm):
    env = Toy()
    pair = networks(env, memory="lstm")
    batch = later_batch(env, pair[0])
    batch["forced"] = torch.rand(*batch.shape, 1) < 0.5
    trained = []
    for shift in (0.0, 1.0):
        torch.manual_seed(1)
        agent = algorithm(*copy.deepcopy(pair))
        agent.update(batch.clone().set("action", batch["action"] + shift * batch["forced"]))
        trained.append(snapshot(agent.actor))
    assert is_unchanged(agent.actor, trained[0])
    assert not is_unchanged(pair[0], trained[0])


def test_a_lag_learns_late_with_ratios_to_the_collecting_policy():
    env = Toy()
    actor, critic = networks(env)
    agent = PPO(actor, critic, lag=2, epochs=1, minibatch_size=54, learning_rate=0.05)
    collector, start, batches = rollouts(env, actor), snapshot(actor), []
    for index in range(5):
        batches.append(collector.collect())
        old = batches[max(index - 2, 0)]
        log_ratio = actor.get_dist(old.clone()).log_prob(old["action"]) - old["action_log_prob"]
        metrics = agent.update(batches[-1])
        assert is_unchanged(actor, start) == (index < 2)
    wanted = (log_ratio.exp() - 1 - log_ratio).mean().item()
    assert 1e-3 < metrics["kl"] == pytest.approx(wanted, rel=1e-3)


def test_a_delay_holds_back_that_many_steps():
    env = Toy()
    actor, critic = networks(env)
    agent, start = PPO(actor, critic, delay=4, epochs=1), copy.deepcopy(list(actor.parameters()))
    agent.update(batch := later_batch(env, actor))
    assert all(map(torch.equal, actor.parameters(), start))
    agent.update(batch)
    assert not any(map(torch.equal, actor.parameters(), start))


@pytest.mark.parametrize("memory", [None, "lstm"])
def test_trpo_leaves_the_actor_bit_identical_and_says_why(memory):
    env = Toy()
    actor, critic = networks(env, memory=memory)
    nn.init.zeros_(critic.network.layers[-1].weight)
    agent, batch, saved = TRPO(actor, critic), later_batch(env, actor), snapshot(actor)
    broken = batch.clone()
    broken["next", "reward"].zero_()
    assert agent.update(broken)["reason"] == "the gradient is zero"
    broken["next", "reward"][2, 3] = torch.nan
    assert agent.update(broken)["reason"] == "the gradient is not finite"
    assert is_unchanged(actor, saved)
    metrics = agent.update(batch)
    assert metrics["accepted"]
    assert 0 < metrics["kl"] <= 0.01
    assert {"expected_improvement", "actual_improvement", "cg_residual", "backtracks"} < set(
        metrics
    )


def test_trpo_keeps_masked_weights_out_of_its_step():
    env = Toy()
    actor, critic = networks(env, memory="lstm", sparsity=0.6)
    before = snapshot(actor)
    assert TRPO(actor, critic, fisher_fraction=0.5).update(later_batch(env, actor))["accepted"]
    for name, mask in before.items():
        if name.endswith("_mask"):
            moved = actor.state_dict()[name[:-5]] != before[name[:-5]]
            assert moved.any()
            assert not moved[~mask].any()


def test_trpo_narrows_the_policy_under_a_quadratic_cost():
    env = Toy(60)
    actor = make_actor(env, hidden=(8,))
    for _ in Trainer(TRPO(actor, make_critic(env), gamma=0.0), env, frames_per_batch=600).iterate(
        9e3
    ):
        pass
    assert (actor.network.layers[-1].log_std < -0.7).all()


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "settings", "updates"),
    # PPO stops once it has learnt: σ then nears 0, where steps at this rate can undo it all.
    [(PPO, {"learning_rate": 0.02}, 7), (TRPO, {"max_kl": 0.05}, 14)],
)
def test_a_users_own_modules_learn(algorithm, settings, updates, recurrent):
    env = Toy(60, recall=recurrent)
    agent = algorithm(*own_networks(recurrent), gamma=0.5, decay=False, **settings)
    trainer = Trainer(agent, env, frames_per_batch=480)
    for _ in trainer.iterate(480 * updates):
        pass
    # Ignoring the cue earns 0, and so does every step after the first without a memory.
    assert trainer.evaluate().mean_return > 2.5


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda a, c: TRPO(a, c, delay=1), "no trust region"),
        (lambda a, c: TRPO(a, a.network.layers[0]), "share no parameters"),
        (lambda a, c: OnlineActorCritic(a, c), "can't train a memory"),
        (lambda a, c: PPO(a, c, learning_rate=float("nan")), "learning_rate must be"),
        (lambda a, c: PPO(a, c, epochs=0), "epochs must be"),
        (lambda a, c: PPO(a, c, gamma=1.5), "gamma must be"),
        (lambda a, c: TRPO(a, c, max_kl=0), "max_kl must be"),
        (lambda a, c: PPO(c, a), "gives no distribution"),
    ],
)
def test_what_makes_no_sense_is_refused(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(*networks(Toy(), memory="lstm"))


def with_a_graph(batch, actor):
    return batch.set("action", batch["action"] + 0 * next(actor.parameters()).sum())


@torch.inference_mode()
def from_inference(batch, actor):
    return batch.clone()


def with_a_ragged_entry(batch, actor):
    rows = [row.clone().set("extra", torch.zeros(9, n + 1)) for n, row in enumerate(batch)]
    return lazy_stack(rows)


@pytest.mark.parametrize(
    "form",
    [
        with_a_graph,
        from_inference,
        with_a_ragged_entry,
        lambda batch, _: batch.set(("next", "reward"), batch["next", "reward"][..., 0]),
        lambda batch, _: batch.apply(lambda x: x.double() if x.is_floating_point() else x),
        lambda batch, _: batch.set_non_tensor("remark", "text").reshape(2, 3, 9).lock_(),
    ],
)
@pytest.mark.parametrize("algorithm", [PPO, TRPO])
def test_a_batch_in_another_form_gives_the_same_update(algorithm, form):
    pair, trained = networks(Toy(), memory="lstm"), []
    batch = later_batch(Toy(), pair[0])
    for change in (form, lambda batch, _: batch):
        torch.manual_seed(1)
        agent = algorithm(*copy.deepcopy(pair), **({"damping": 1.0} if algorithm is TRPO else {}))
        with torch.inference_mode(change is from_inference):
            agent.update(change(batch.clone(), agent.actor))
        trained.append(agent.parameters())
    torch.testing.assert_close(*trained, atol=1e-4, rtol=0)


def test_a_rate_that_is_set_decays_from_there():
    agent = PPO(*networks(Toy()), learning_rate=0.1)
    agent.decay_rates(0.5)
    agent.optimizer.param_groups[0]["lr"] = 0.01
    agent.decay_rates(0.75)
    assert agent.optimizer.param_groups[0]["lr"] == pytest.approx(0.005)
