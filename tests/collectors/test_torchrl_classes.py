"""Our actors, handed straight to TorchRL's collectors, by their older names where those exist."""

from contextlib import contextmanager
from functools import partial

import pytest
import torchrl.collectors
from collector_cases import (
    assert_collected_by,
    assert_memory_is_carried_and_cleared,
    clock_env,
    flip_masks,
    lively_actor,
    stock_class,
)
from torchrl.envs import GymEnv, InitTracker, SerialEnv, TransformedEnv

from sparsefly.envs import make_env

cartpole = partial(GymEnv, "CartPole-v1", max_episode_steps=5)
pendulum = partial(GymEnv, "Pendulum-v1", max_episode_steps=5)
ENVS = {
    "ours": clock_env,
    "ours, tracked": lambda: TransformedEnv(clock_env(), InitTracker()),
    "one-hot": cartpole,
    "continuous": pendulum,
    "tracked": lambda: TransformedEnv(cartpole(), InitTracker()),
    "partial resets": lambda: SerialEnv(2, [pendulum, partial(pendulum, max_episode_steps=3)]),
}
# In torchrl 0.12, workers on "cpu:0" never get new weights, not even those of a plain nn.Linear.
APART = "cpu" if hasattr(torchrl.collectors, "MultiSyncDataCollector") else "cpu:0"


@contextmanager
def running(name, *arguments, **options):
    collector = stock_class(name)(*arguments, total_frames=-1, **options)
    try:
        yield collector
    finally:
        collector.shutdown()


def check(collector, actor, recurrent=True):
    batches = iter(collector)
    if recurrent:
        assert_memory_is_carried_and_cleared(actor, [next(batches).clone() for _ in range(3)])
    flip_masks(actor)
    collector.update_policy_weights_()
    assert_collected_by(actor, next(batches))


@pytest.mark.parametrize("device", [None, "cpu:0"])  # another device makes it copy the policy
@pytest.mark.parametrize("name", ENVS)
def test_an_lstm_in_the_single_process_collector(name, device):
    env = ENVS[name]()
    actor = lively_actor(env, memory="lstm")
    frames = 4 * env.batch_size.numel()
    with running("Collector", env, actor, frames_per_batch=frames, policy_device=device) as stock:
        check(stock, actor)


def test_an_lstm_without_buffers():
    actor = lively_actor(cartpole(), memory="lstm")
    options = {"frames_per_batch": 4, "policy_device": "cpu:0", "use_buffers": False}
    with running("Collector", cartpole, actor, **options) as stock:
        check(stock, actor)


def test_an_lstm_in_an_envs_own_rollout():
    env = clock_env()
    actor = lively_actor(env, memory="lstm")
    batch = env.rollout(12, actor, break_when_any_done=False)
    assert_memory_is_carried_and_cleared(actor, [batch])


def test_a_feed_forward_actor_on_a_fly_task():
    env = make_env("plume", num_envs=2)
    actor = lively_actor(env)
    with running("Collector", env, actor, frames_per_batch=8, policy_device="cpu:0") as stock:
        check(stock, actor, recurrent=False)


@pytest.mark.parametrize(
    ("makers", "frames", "device"), [([clock_env] * 2, 32, APART), ([cartpole], 4, None)]
)
def test_an_lstm_in_the_multi_process_collector(makers, frames, device):
    actor = lively_actor(makers[0](), memory="lstm")
    options = {"frames_per_batch": frames, "policy_device": device, "cat_results": "stack"}
    with running("MultiSyncCollector", makers, actor, **options) as stock:
        check(stock, actor)
