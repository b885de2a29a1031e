"""Penalties, replaced losses, and agents and schedules of a user's own."""

import copy

import pytest
import torch
from run_cases import assert_identical, local_run, skip_pictures, small_trainer, train
from tensordict import TensorDict
from torch import nn
from torchrl.objectives import ClipPPOLoss, LossModule
from toys import Toy, is_unchanged, later_batch, networks, own_networks, snapshot

from sparsefly.agents import PPO, TRPO, Agent, GradualPruning, RigL, Schedule, TRPOLoss
from sparsefly.training import Trainer, read_metrics

ONE_STEP = {"epochs": 1, "minibatch_size": 54, "max_grad_norm": None, "learning_rate": 0.0}


def activity(agent, minibatch):
    return minibatch["features"].abs().mean()


def by_hand(actor, batch):
    """The last hidden layer, one env and step at a time."""
    network, rows = actor.network, []
    for row in batch:
        state = {key: row[key][:1] for key in network.state_shapes}
        for step in row:
            x = network.normalizer(step["observation"][None])
            for layer in network.layers[:-2]:
                if state and layer is network.layers[0]:
                    x, state = layer(x[None], state, (~step["is_init"][None]).float())
                    x = x[0]
                else:
                    x = layer(x)
            rows.append(x[0])
    return torch.stack(rows).view(*batch.shape, -1)


@pytest.mark.parametrize("memory", [None, "lstm"])
def test_a_penalty_adds_its_gradient_and_is_logged(memory):
    env = Toy()
    pair = networks(env, memory=memory)
    batch = later_batch(env, pair[0])

    def penalty(agent, steps):  # it pairs features with other entries, so their order matters
        return (steps["features"] * steps["observation"][..., 2:]).mean() + steps["loc"].mean()

    agents = [PPO(*copy.deepcopy(pair), **ONE_STEP, penalties=p) for p in ({"mine": penalty}, None)]
    metrics = [agent.update(batch) for agent in agents]
    features = by_hand(pair[0], batch)
    entries = {"features": features, "loc": pair[0].network.layers[-2](features)}
    wanted = penalty(None, entries | {"observation": batch["observation"]})
    assert metrics[0]["mine"] == pytest.approx(wanted.item(), abs=1e-6)
    added = [a.grad - b.grad for a, b in zip(*(x.actor.parameters() for x in agents), strict=True)]
    gradients = torch.autograd.grad(wanted, list(pair[0].parameters()), materialize_grads=True)
    torch.testing.assert_close(added, list(gradients), atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("algorithm", [PPO, TRPO])
def test_a_penalty_on_activity_lowers_it(algorithm, recurrent, own):
    found = []
    for weight in (0.0, 5.0):
        torch.manual_seed(0)
        env, penalties = Toy(16), {"l1": lambda *args, w=weight: w * activity(*args)}
        pair = (
            own_networks(recurrent) if own else networks(env, memory="lstm" if recurrent else None)
        )
        agent = algorithm(
            *pair,
            learning_rate=0.01,
            penalties=penalties | {"seen": lambda *a: activity(*a).detach()},
        )
        *_, stats = Trainer(agent, env, frames_per_batch=64).iterate(64 * 4)
        assert stats.metrics["agent/l1"] == pytest.approx(weight * stats.metrics["agent/seen"])
        found.append(stats.metrics["agent/seen"])
    assert found[1] < 0.9 * found[0]


@pytest.mark.parametrize(
    ("penalties", "message"),
    [
        ([activity], "must map names to functions"),
        ({"l1": 0.1}, "must map names to functions"),
        ({"l1": lambda _, steps: steps["features"]}, r"'l1' must give a scalar tensor, not shape"),
        ({"l1": lambda *_: 0.5}, "'l1' must give a scalar tensor, not 0.5"),
        ({"kl": activity}, "'kl'.*another name"),
        ({"grad_norm": activity}, "'grad_norm'.*another name"),
    ],
)
def test_a_penalty_that_cannot_work_is_refused(penalties, message):
    actor, critic = networks(Toy())
    with pytest.raises(ValueError, match=message):
        PPO(actor, critic, penalties=penalties).update(later_batch(Toy(), actor))


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize("memory", [None, "lstm"])
def test_torchrls_loss_in_place_of_ours_gives_the_same_run(memory, functional):
    trained = []
    for is_replaced in (False, True):
        torch.manual_seed(0)
        env = Toy(16)
        agent = PPO(*networks(env, memory=memory), entropy_weight=0.1, max_kl=1.0)
        assert isinstance(agent.loss, LossModule)
        if is_replaced:
            settings = {"entropy_coeff": 0.1, "critic_coeff": 0.5, "loss_critic_type": "l2"}
            agent.loss = ClipPPOLoss(agent.actor, agent.critic, functional=functional, **settings)
        *_, stats = (trainer := Trainer(agent, env, frames_per_batch=96)).iterate(192)
        assert ("agent/ESS" in stats.metrics) == is_replaced
        trained.append(agent.parameters())
    assert trainer.backend_notes == [
        "PPO's update runs on the plain code: agent.loss is a ClipPPOLoss"
    ]
    torch.testing.assert_close(*trained, atol=2e-5, rtol=0)


def test_trpo_follows_a_replaced_loss():
    class Reversed(TRPOLoss):
        def objective(self, distribution, choices):
            return -super().objective(distribution, choices)

    pair, moves = networks(Toy()), []
    batch, start = later_batch(Toy(), pair[0]), nn.utils.parameters_to_vector(pair[0].parameters())
    for kind in (TRPOLoss, Reversed):
        agent = TRPO(*copy.deepcopy(pair), line_search=False)
        agent.loss = kind(agent.actor)
        agent.update(batch)
        moves.append(nn.utils.parameters_to_vector(agent.actor.parameters()) - start)
    assert moves[0].norm() > 0.01
    torch.testing.assert_close(moves[0], -moves[1])


@pytest.mark.parametrize(
    ("entry", "message"), [("cost", "starts with 'loss'"), ("loss", "max_kl needs")]
)
def test_a_loss_that_lacks_an_entry_is_refused(entry, message):
    agent = PPO(*networks(Toy()), max_kl=0.1)
    agent.loss = lambda steps: TensorDict({entry: agent.value(steps).mean()})
    with pytest.raises(ValueError, match=message):
        agent.update(later_batch(Toy(), agent.actor))


class Tempered(Agent):
    """A policy gradient with a module and an optimiser of its own."""

    def __init__(self, actor, critic):
        super().__init__(actor, critic, gamma=0.3)
        self.temperature = nn.PReLU()
        self.optimizer = torch.optim.RMSprop([*self.parameters(), self.temperature.weight], 0.01)

    def update(self, batch, progress=0.0):
        rollout = self.read(batch)
        self.estimate_advantages(rollout, gae_lambda=0.9)
        gain = self.distribution(rollout).log_prob(rollout["action"]) * rollout["advantage"][..., 0]
        error = self.value(rollout) - rollout["value_target"]
        loss = error.square().mean() - gain.mean() + self.temperature(-error.abs()).mean().square()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.update_normalizers(rollout)
        return {"loss": loss, "remark": "fine"}


@pytest.mark.parametrize("memory", [None, "lstm"])
def test_an_agent_of_ones_own_learns_while_it_is_pruned(memory):
    env = Toy(96, discrete=True, recall=memory is not None)
    agent = Tempered(*networks(env, memory=memory))
    trainer = Trainer(
        agent, env, frames_per_batch=480, schedules=[GradualPruning(0.3, by="fisher")]
    )
    *_, stats = trainer.iterate(480 * 50)
    assert trainer.evaluate().mean_return > 3.6  # without the cue, it is at most 3
    assert stats.notes == ("fine",)
    layer = agent.actor.network.layers[-3]
    assert not agent.optimizer.state[layer.weight]["square_avg"][~layer.weight_mask].any()


def test_an_agent_of_ones_own_resumes_as_if_unbroken(tmp_path, monkeypatch):
    skip_pictures(monkeypatch)
    train(local_run(unbroken := small_trainer(agent=Tempered), tmp_path / "a"), 4)
    train(local_run(small_trainer(agent=Tempered), tmp_path / "b"), 2)
    train(local_run(resumed := small_trainer(1, agent=Tempered), tmp_path / "b", resume=True), 4)
    assert resumed.agent.temperature.weight == unbroken.agent.temperature.weight != 0.25
    assert_identical(resumed.agent.state_dict(), unbroken.agent.state_dict())
    losses = [[row["agent/loss"] for row in read_metrics(tmp_path / name)] for name in "ab"]
    assert losses[0] == losses[1]


def test_a_replaced_optimiser_takes_the_place_of_the_old_one():
    agent = Tempered(*networks(Toy()))
    agent.optimizer = torch.optim.SGD(agent.parameters())
    assert agent.optimizers == [agent.optimizer]


def test_a_schedule_of_ones_own_acts_after_each_update_and_logs():
    class Stop(Schedule):
        def __init__(self, at):
            self.at = at

        def apply(self, agent, before, now):
            agent.optimizers[0].param_groups[0]["lr"] *= now < self.at
            return {"now": now}

    env = Toy()
    agent = PPO(*networks(env, normalize=False), decay=False)
    trainer, moved = Trainer(agent, env, frames_per_batch=24, schedules=[Stop(0.5)]), []
    before = snapshot(agent.actor)
    for stats in trainer.iterate(96):
        moved.append((stats.metrics["topology/now"], not is_unchanged(agent.actor, before)))
        before = snapshot(agent.actor)
    assert moved == [(0.25, True), (0.5, True), (0.75, False), (1.0, False)]


def test_a_schedule_that_needs_a_rollout_refuses_an_agent_that_keeps_none():
    class Idle(Agent):
        def update(self, batch, progress=0.0):
            return {}

    env = Toy()
    trainer = Trainer(
        Idle(*networks(env, sparsity=0.5)), env, frames_per_batch=24, schedules=[RigL()]
    )
    with pytest.raises(ValueError, match="needs a rollout"):
        next(trainer.iterate(240))
