"""Built-in actors get the fast forms whatever the env's spaces, and give what `eager` gives."""

from functools import partial

import pytest
import torch
from collector_cases import IMAGE, MIXTURE, PARTS, random_env
from gymnasium import spaces
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import ProbabilisticActor

from sparsefly.agents import PPO, TRPO, make_actor, make_critic
from sparsefly.agents.backends import Backend, acting, linearization
from sparsefly.agents.backends.cpu import epochs
from sparsefly.collectors import make_collector
from sparsefly.training import Trainer, evaluate

# The env, the actor's options, and whether its network and its head have kernels.
CASES = {
    "entries and a box": ({"sees": PARTS}, {}, True),
    "a mask": ({"does": spaces.Discrete(3), "valid": [1, 0, 1]}, {"memory": "lstm"}, True),
    "a mixture": ({"does": MIXTURE, "valid": [1, 0, 1]}, {}, False),
    "one of the entries": ({"sees": PARTS}, {"in_keys": ["room"]}, True),
    "squashed": ({}, {"squash": True}, True),
    "a matrix": ({"does": spaces.Box(0, 3, (2, 2))}, {}, True),
    "several choices": ({"does": spaces.MultiDiscrete([2, 3], start=[5, 0])}, {}, False),
    "an image": ({"sees": IMAGE}, {}, True),
}


def train(case, algorithm, backend):
    (settings, options, _), _ = CASES[case], torch.manual_seed(0)
    env = random_env(**settings)
    actor = make_actor(env, hidden=(6, 5), **options)
    with torch.no_grad():
        for parameter in actor.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    # The first images saturate a tanh. Its slope is then rounding error, which Adam magnifies.
    critic = make_critic(env, hidden=(5,), activation="relu" if case == "an image" else "tanh")
    agent = algorithm(actor, critic, entropy_weight=0.1)
    trainer = Trainer(agent, env, frames_per_batch=32, backend=backend)
    figures = [stats.metrics for stats in trainer.iterate(64)]
    figures = [{k: v for k, v in each.items() if k.startswith("agent/")} for each in figures]
    assert trainer.backend_notes == []
    return actor.state_dict(), agent.critic.state_dict(), agent.latest.to_dict(), figures


@pytest.mark.parametrize(
    ("case", "algorithm"),
    [
        pytest.param(case, kind, marks=[pytest.mark.slow] * (n > 2 or kind != "ppo"))
        for n, case in enumerate(CASES)
        for kind in ("ppo", "trpo")
    ],
)
def test_the_fast_forms_serve_and_give_what_torch_gives(case, algorithm, monkeypatch):
    served, choose = set(), Backend._choose
    monkeypatch.setattr(Backend, "_choose", lambda *a: served.add(type(p := choose(*a))) or p)
    options = {"ppo": partial(PPO, epochs=2), "trpo": partial(TRPO, damping=1.0, cg_steps=3)}
    found, wanted = (train(case, options[algorithm], each) for each in ("auto", "eager"))
    torch.testing.assert_close(found, wanted, atol=3e-4, rtol=1e-3)
    assert acting.Acting in served
    assert any(issubclass(path, epochs.PPOEpochs) for path in served) == (
        algorithm == "ppo" and CASES[case][2]
    )
    has_fisher = algorithm == "trpo" and case != "an image"
    assert (linearization.WrittenOutFisher in served) == has_fisher


def test_no_action_is_taken_where_none_is_valid():
    env = random_env(does=spaces.Discrete(3), valid=[0, 0, 0])
    with pytest.raises(ValueError, match="leaves no valid action"):
        make_collector(env, make_actor(env), frames_per_batch=4).collect()


@pytest.mark.parametrize("kind", ["fast", "sync"])
def test_a_users_choices_count_from_the_envs_start(kind):
    env, layer = random_env(does=spaces.Discrete(3, start=5)), nn.Linear(3, 3)
    layer.bias.data[1] = 50.0
    module = TensorDictModule(layer, ["observation"], ["logits"])
    actor = ProbabilisticActor(
        module, ["logits"], distribution_class=torch.distributions.Categorical
    )
    trainer = Trainer(PPO(actor, nn.Linear(3, 1)), env, frames_per_batch=20, collector=kind)
    assert next(trainer.iterate(20)).episode_return == 5 * 6
    assert trainer.agent.latest["action"].eq(1).all()
    assert evaluate(actor, env, episodes=2).mean_return == 5 * 6
    # A built-in actor knows the env's numbers, and they are not moved again.
    batch = make_collector(env, make_actor(env), frames_per_batch=20, kind=kind).collect()
    assert batch["action"].equal(batch["next", "reward"][..., 0].long())
