"""A rollout that is one compiled call, against TorchRL's collector on the plain code."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict.nn import TensorDictModule
from torch import nn
from torch.distributions import Categorical
from torchrl.modules import ProbabilisticActor

from sparsefly.agents import make_actor
from sparsefly.agents.backends import Backend
from sparsefly.collectors import make_collector
from sparsefly.envs import make_env
from sparsefly.training.trainer import serving


def own(_env):
    body = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    logits = TensorDictModule(body, ["observation"], ["logits"])
    return ProbabilisticActor(
        logits, ["logits"], distribution_class=Categorical, return_log_prob=True
    )


def batches(kind, build, envs, steps, limit, change=lambda env: None):
    torch.manual_seed(envs)
    change(env := make_env("CartPole-v1", num_envs=envs, seed=steps, max_episode_steps=limit))
    calls, rollout = [], env._copies.rollout
    env._copies.rollout = lambda *args: calls.append(args) or rollout(*args)
    with serving(backend := Backend(is_eager=kind == "sync")):
        collector = make_collector(env, build(env), frames_per_batch=envs * steps, kind=kind)
        torch.manual_seed(0)
        found = [collector.collect().clone() for _ in range(3)]
    return found, len(calls), backend.notes


def assert_same(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.names == theirs.names
        torch.testing.assert_close(ours.to_dict(), theirs.to_dict(), atol=1e-5, rtol=1e-5)


@settings(max_examples=8)
@given(
    st.sampled_from([make_actor, own]), st.integers(1, 60), st.integers(1, 20), st.integers(1, 30)
)
def test_it_gives_torchrls_batches(build, envs, steps, limit):
    found, calls, notes = batches("fast", build, envs, steps, limit)
    assert (calls, notes) == (3, [])
    assert_same(found, batches("sync", build, envs, steps, limit)[0])


def test_a_replaced_step_is_not_skipped():
    def double_rewards(env):
        step = env.array_step
        env.array_step = lambda actions: (e := step(actions)) | {"reward": 2 * e["reward"]}

    found, calls, _ = batches("fast", make_actor, 3, 5, 20, double_rewards)
    assert (calls, found[0]["next", "reward"].unique().item()) == (0, 2)


@pytest.mark.parametrize("options", [{"memory": "gru"}, {"hidden": (300, 300)}], ids=str)
def test_other_actors_go_step_by_step(options):
    found, calls, _ = batches("fast", lambda env: make_actor(env, **options), 3, 5, 20)
    assert (calls, found[0].shape) == (0, (3, 5))
