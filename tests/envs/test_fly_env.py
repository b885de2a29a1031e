"""What every fly task must do."""

import copy
import io
import pickle
from dataclasses import fields

import numpy as np
import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchrl.envs.utils import ExplorationType, check_env_specs, set_exploration_type

from sparsefly.collectors.stock import prepared
from sparsefly.envs import FlyEnv, episodes, make_env
from sparsefly.envs.drawing import plot_flights
from sparsefly.envs.flights import record_flights
from sparsefly.envs.registry import TASKS
from sparsefly.envs.task import Start

VARIANTS = [
    *((name, {}) for name in TASKS),
    ("plume", {"wind": "mixed", "odour_scale": "linear", "start": "quantile", "max_speed": 1}),
    ("plume", {"wind": "switch_many", "start": "grid"}),
    ("homing", {"outbound_steps": 9, "min_outbound_fraction": 0.1, "inbound_steps": 20}),
    ("homing", {"sensor_noise": 0.1, "outbound_steps": 5}),
    ("hover", {"delay": 0, "pulses": 0}),
    ("hover", {"delay": 3, "pulses": 3, "episode_steps": 20}),
    ("fixation", {"delay": 0, "max_bar_degrees": 180, "episode_steps": 10}),
    ("plume", {"protocol": "singh2023", "curriculum_frames": 0, "wind": "switch_many"}),
    ("homing", {"sensory_delay_seconds": 0.1, "motor_delay_seconds": 0.04, "outbound_steps": 5}),
]
every_task = pytest.mark.parametrize("name", TASKS)
every_variant = pytest.mark.parametrize(("name", "settings"), VARIANTS)


def fly(env, steps):
    """All that the env returns under fixed random actions, as one tensor."""
    shape = steps, env.num_envs, env.task.action_size
    seen = []
    for action in torch.randn(shape, generator=torch.Generator().manual_seed(1)):
        entries = env.raw_step(action)
        seen += entries.values()
        seen += env.raw_reset(entries["terminated"] | entries["truncated"]).values()
    return torch.cat([entry.flatten(1) for entry in seen], 1)


@every_task
def test_specs_hold(name):
    check_env_specs(make_env(name, num_envs=3, seed=0))


@every_variant
def test_compiled_step_equals_torch_step(name, settings):
    env = make_env(name, num_envs=64, seed=0, **settings)
    task, unequal = env.task, 0
    for _ in range(70):
        action, noise = 2 * torch.rand(64, task.action_size) - 1, torch.randn(64, task.noise_size)
        before = env.state.clone()
        steps = task.step(env.state, action, noise), task.step_compiled(env.state, action, noise)
        assert torch.equal(env.state, before)
        assert [(x.shape, x.dtype) for x in steps[0]] == [(x.shape, x.dtype) for x in steps[1]]
        plain, compiled = (torch.cat([x.view(64, -1) for x in step], 1) for step in steps)
        unequal += int((~torch.isclose(plain, compiled, rtol=1e-4, atol=3e-5)).any(1).sum())
        entries = env.raw_step(action)
        env.raw_reset(entries["terminated"] | entries["truncated"])
    # Rounding can put a fly on either side of a puff's sharp edge.
    assert unequal <= (3 if "plume" in name else 0)


class RefuseHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves((args, kwargs, result)):
            assert not torch.is_tensor(tensor) or tensor.is_meta or tensor.ndim == 0, function
        return result


@every_variant
def test_steps_never_touch_the_host(name, settings, monkeypatch):
    monkeypatch.setattr(episodes, "_STEPS_PER_POOL", 2)
    env = make_env(name, num_envs=4, seed=0, device="meta", **settings)
    action = torch.zeros(4, env.task.action_size, device="meta")
    env.raw_step(action)
    with RefuseHostTensors():
        entries = env.raw_step(action)
        entries = env.raw_reset(entries["terminated"])
    assert entries["observation"].shape == (4, *env.task.observation_shape)


@pytest.mark.cuda
@every_variant
def test_cuda_step_equals_cpu_step_and_never_waits(name, settings):
    env = make_env(name, num_envs=64, seed=0, device="cuda", **settings)
    check_env_specs(env)
    action = 2 * torch.rand(64, env.task.action_size, device="cuda") - 1
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(70):
            entries = env.raw_step(action)
            env.raw_reset(entries["terminated"] | entries["truncated"])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    inputs = env.state, action, torch.randn(64, env.task.noise_size, device="cuda")
    here, there = env.task.step_compiled(*(x.cpu() for x in inputs)), env.task.step(*inputs)
    close = torch.isclose(here.observation, there.observation.cpu(), rtol=1e-4, atol=1e-4)
    assert close.flatten(1).all(1).sum() >= 63
    make_env(name, num_envs=64, **settings).load_state_dict(env.state_dict())


@every_task
def test_the_seed_alone_decides_the_run(name):
    global_state = torch.get_rng_state()
    first, again, other = (fly(make_env(name, num_envs=4, seed=seed), 70) for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), global_state)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    reseeded = make_env(name, num_envs=4)
    reseeded.set_seed(1)
    assert torch.equal(fly(reseeded, 70), first)


@every_task
def test_saved_copied_and_pickled_envs_go_on_exactly(name):
    env, restored = (make_env(name, num_envs=4, seed=seed) for seed in (0, 1))
    fly(env, 30)
    file = io.BytesIO()
    torch.save(env.state_dict(), file)
    twins = restored, copy.deepcopy(env), pickle.loads(pickled := pickle.dumps(env))
    expected = fly(env, 70)
    file.seek(0)
    restored.load_state_dict(torch.load(file, weights_only=True))
    assert all(torch.equal(fly(twin, 70), expected) for twin in twins)
    assert len(pickled) < 200_000  # a plume bank takes 30 MB


def test_a_state_that_does_not_fit_is_refused_whole():
    env, untouched = (make_env("plume", num_envs=2, seed=0) for _ in range(2))
    for saved, message in [
        (make_env("plume", num_envs=3).state_dict(), "shape"),
        (make_env("plume_memory", num_envs=2).state_dict(), "PlumeMemory"),
        ({**env.state_dict(), "format": 99}, "format 99"),
    ]:
        with pytest.raises(ValueError, match=message):
            env.load_state_dict(saved)
    assert torch.equal(fly(env, 5), fly(untouched, 5))


@given(st.lists(st.booleans(), min_size=1, max_size=9), st.integers(0, 12))
def test_both_ways_to_restart_take_the_next_unused_starts(which, taken):
    now = Start(torch.rand(len(which), 3), torch.rand(len(which), 2, 4))
    pool = Start(torch.rand(5, 3), torch.rand(5, 2, 4))
    for take in (episodes._take_starts, episodes._take_in_numpy):
        after, count = take(now, pool, torch.tensor(taken), torch.tensor(which).unsqueeze(1))
        assert count == taken + sum(which)
        for env, restarted in enumerate(which):
            source, row = (pool, (taken + sum(which[:env])) % 5) if restarted else (now, env)
            assert all(torch.equal(a[env], b[row]) for a, b in zip(after, source, strict=True))


def test_torchrl_rollouts_restart_only_the_finished_envs():
    env = make_env("hover", num_envs=5, seed=0)
    rollout = env.rollout(60, break_when_any_done=False)
    done = rollout["next", "done"][:, :-1, 0]
    assert 0 < done.sum() < done.numel() / 4
    assert torch.equal(rollout["is_init"][:, 1:, 0], done)
    same = rollout["observation"][:, 1:] == rollout["next", "observation"][:, :-1]
    assert torch.equal(same.all(2), ~done)


@every_task
def test_actions_are_clipped_and_nan_does_not_crash(name):
    first, second = (make_env(name, num_envs=2, seed=0) for _ in range(2))
    action = torch.ones(2, first.task.action_size)
    first.raw_step(action), second.raw_step(50 * action.double().requires_grad_())
    assert torch.equal(first.state, second.state)
    for value in (torch.nan, 1.0):
        first.raw_step(value * action)
    assert first.raw_reset(torch.ones(2, 1, dtype=torch.bool))["observation"].isfinite().all()


@every_task
def test_flights_are_plotted_and_rendered(name):
    env = make_env(name, num_envs=2, seed=0, render_mode="rgb_array")
    at_start = env.render()
    flights = record_flights(env)
    assert (at_start.shape, at_start.dtype) == ((352, 640, 3), np.uint8)
    assert not np.array_equal(env.render(1), at_start)
    flights = [flights[0]._replace(success=True), flights[1]._replace(success=False)]
    labels = plot_flights(env.task, flights).axes[0].get_legend_handles_labels()[1]
    assert sum(label.endswith("(1)") for label in labels) == 2


@pytest.mark.parametrize("kind", [None, "lstm", "own", "own lstm"])
def test_an_actor_flies_as_it_does_in_torchrls_rollout(kind):
    env = make_env("plume_memory", num_envs=2, seed=0)
    if kind in (None, "lstm"):
        actor, stepped = toys.networks(env, memory=kind)[0], env
    else:
        actor = toys.own_networks(recurrent="lstm" in kind)[0]
        stepped = prepared(env, actor)
    env.reseed(1)
    flights = record_flights(env, actor)
    env.reseed(1)
    states, steps = [], min(len(flight.states) for flight in flights) - 2
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        stepped.rollout(steps, actor, callback=lambda *_: states.append(env.state))
    assert len(states) > 10
    for flight, expected in zip(flights, torch.stack(states, 1), strict=True):
        np.testing.assert_allclose(flight.states[1 : len(states) + 1], expected, atol=1e-5)
    assert actor.training


def test_the_default_is_the_plume():
    assert FlyEnv().task == make_env().task == TASKS["plume"]()
    assert make_env(device="auto").device.type == "cpu"  # one fly is faster there


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "plum"}, "unknown env 'plum'.*plume_memory.*CartPole"),
        ({"wnd": "sparse"}, "no setting 'wnd'.*wind"),
        ({"wind": "gale"}, "wind should be .*'switch_many'.*, not 'gale'"),
        ({"name": "hover", "delay": 1.5}, "delay should be a valid integer, not 1.5"),
        ({"name": "fixation", "max_bar_degrees": 5}, "max_bar_degrees.*or equal to 15, not 5"),
        ({"num_envs": 0}, "num_envs"),
        ({"seed": -1}, "seed"),
        ({"device": "cuda:99"}, "no CUDA device.*cpu"),
        ({"device": "gpu"}, "unknown device 'gpu'"),
        ({"render_mode": "human"}, "rgb_array"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_env(**arguments)


@every_task
def test_every_setting_is_checked(name):
    for field in fields(TASKS[name]):
        for value in (-1, float("nan"), float("inf"), "many", None):
            with pytest.raises(ValueError, match=field.name):
                TASKS[name](**{field.name: value})


def test_misuse_is_named():
    env = make_env(num_envs=2)
    with pytest.raises(ValueError, match=r"shape \(2, 2\)"):
        env.raw_step(torch.zeros(2))
    with pytest.raises(ValueError, match=r"shape \(2, 1\)"):
        env.raw_reset(torch.ones(1, 1, dtype=torch.bool))
    with pytest.raises(ValueError, match="render_mode"):
        env.render()
