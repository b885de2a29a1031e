import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchrl.objectives import ClipPPOLoss, LossModule
from torchrl.objectives.value.functional import generalized_advantage_estimate
from toys import Toy, later_batch, networks, rollouts

from sparsefly.agents import PPO, TRPO
from sparsefly.agents.algorithms.advantages import critic_values, generalized_advantages
from sparsefly.agents.algorithms.losses import clipped_gradient
from sparsefly.agents.algorithms.rollout import Choices, read_steps
from sparsefly.agents.networks.heads import FAMILIES


@given(st.integers(1, 12), st.floats(0, 1), st.sampled_from([torch.float32, torch.float64]))
def test_advantages_equal_torchrls(steps, gae_lambda, dtype):
    reward, value, next_value = torch.randn(3, steps, 4, dtype=dtype)
    done = torch.rand(steps, 4) < 0.3
    terminated = done & (torch.rand(steps, 4) < 0.5)
    ours = generalized_advantages(reward, value, next_value, terminated, done, 0.9, gae_lambda)
    inputs = (x.T.unsqueeze(-1) for x in (value, next_value, reward, done, terminated))
    theirs, _ = generalized_advantage_estimate(0.9, gae_lambda, *inputs)
    torch.testing.assert_close(ours, theirs[..., 0].T, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("memory", [None, "lstm"])
def test_targets_equal_a_hand_written_loop_across_rollouts(memory):
    """Time limits bootstrap from the true last observation, and terminations from zero."""
    env = Toy()
    actor, critic = networks(env, memory=memory)
    actor.network.normalizer = critic.network.normalizer = None
    agent = PPO(
        actor, critic, learning_rate=0.0, gamma=0.9, gae_lambda=0.8, normalize_returns=False
    )
    collector, states = rollouts(env, actor, steps=6), [None] * 6
    for _ in range(2):
        batch = collector.collect()
        agent.update(batch)
        for copy, row in enumerate(batch):
            values, errors = [], []
            for step in row:
                value, states[copy] = critic.network(step["observation"][None, None], states[copy])
                ahead, _ = critic.network(step["next", "observation"][None, None], states[copy])
                ahead = 0.0 if step["next", "terminated"] else ahead.item()
                values.append(value.item())
                errors.append(step["next", "reward"].item() + 0.9 * ahead - value.item())
                states[copy] = None if step["next", "done"] else states[copy]
            advantage = 0.0
            for t in reversed(range(6)):
                advantage = errors[t] + (0.0 if row["next", "done"][t] else 0.72 * advantage)
                wanted = pytest.approx(values[t] + advantage, abs=1e-4)
                assert agent.latest["target"][t, copy].item() == wanted


def test_a_users_feed_forward_critic_gets_the_true_last_observation():
    env = Toy()
    actor, _ = networks(env)
    critic = PPO(actor, layer := torch.nn.Linear(3, 1)).critic
    batch = later_batch(env, actor)
    _, next_value, _ = critic_values(critic, read_steps(batch, actor, critic))
    torch.testing.assert_close(next_value, layer(batch["next", "observation"])[..., 0].T)


@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize("memory", [None, "lstm"])
def test_ppo_gradients_equal_those_of_torchrls_loss(discrete, memory):
    env = Toy(discrete=discrete)
    actor, critic = networks(env, memory=memory, sparsity=0.3)
    critic = networks(env)[1]
    actor.network.normalizer = critic.network.normalizer = None
    batch = later_batch(env, actor)
    batch["action_log_prob"] += 0.3 * torch.randn(batch.shape)  # so that some ratios are clipped
    settings = {"epochs": 1, "minibatch_size": 54, "max_grad_norm": None, "learning_rate": 0.0}
    agent = PPO(actor, critic, entropy_weight=0.1, value_weight=0.5, **settings)
    metrics = agent.update(batch)

    batch["advantage"] = agent.latest["advantage"].T.unsqueeze(-1)
    batch["value_target"] = agent.latest["target"].T.unsqueeze(-1)
    stock = ClipPPOLoss(
        actor, critic, entropy_coeff=0.1, critic_coeff=0.5, loss_critic_type="l2", functional=False
    )(batch)
    parameters = [*actor.parameters(), *critic.parameters()]
    total = stock["loss_objective"] + stock["loss_entropy"] + stock["loss_critic"]
    torch.testing.assert_close(
        [p.grad for p in parameters], list(torch.autograd.grad(total, parameters))
    )
    assert metrics["policy_loss"] == pytest.approx(stock["loss_objective"].item(), abs=1e-5)
    assert 0 < metrics["clip_fraction"] == pytest.approx(stock["clip_fraction"].item())


@given(st.sampled_from(["gaussian", "categorical"]), st.integers(1, 5), st.floats(0, 0.2))
def test_the_compiled_loss_equals_the_plain_one(name, size, entropy_weight):
    family = FAMILIES[name]
    outputs = torch.randn(4, 7, 2 * size)
    action = family.act(outputs, deterministic=False)
    old = family.distribution(outputs).log_prob(action) + 0.3 * torch.randn(4, 7)
    made = Choices(action, old, torch.randn(4, 7), (torch.rand(4, 7) > 0.3).float())
    compiled = clipped_gradient(family, outputs, made, 0.2, entropy_weight)
    plain = clipped_gradient(family, outputs.double(), made, 0.2, entropy_weight)
    torch.testing.assert_close(compiled, plain, check_dtype=False, atol=1e-5, rtol=1e-4)


def test_trpos_objective_is_a_loss_module():
    env = Toy()
    agent = TRPO(*networks(env, memory="lstm"))
    batch = later_batch(env, agent.actor)
    batch["advantage"] = torch.randn(*batch.shape, 1)
    batch["action_log_prob"] -= 0.5
    assert isinstance(agent.loss, LossModule)
    wanted = -torch.tensor(0.5).exp() * batch["advantage"].mean()
    torch.testing.assert_close(agent.loss(batch)["loss_objective"], wanted)
