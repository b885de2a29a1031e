"""Kernels take the cores that are free, and no result depends on how many those were."""

import itertools
import os
from types import SimpleNamespace

import pytest
import torch

from sparsefly.agents import PPO, TRPO, make_actor, make_critic
from sparsefly.agents.backends import threads
from sparsefly.agents.backends.cpu import launch
from sparsefly.envs import make_env
from sparsefly.training import Trainer


@pytest.fixture(autouse=True)
def _four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def machine(monkeypatch):
    """Eight cores, on which `work` lets a second pass with that share of each one busy."""
    state = SimpleNamespace(now=0.0, own=0.0, busy=[0.0] * 8, allowed=range(8), quota=8)

    def work(own, *shares):
        state.now, state.own = state.now + 1, state.own + own
        state.busy = [sum(pair) for pair in itertools.zip_longest(state.busy, shares, fillvalue=0)]

    clock = SimpleNamespace(monotonic=lambda: state.now, process_time=lambda: state.own)
    system = SimpleNamespace(
        cpu_times=lambda percpu: [SimpleNamespace(user=b / 2, system=b / 2) for b in state.busy],
        Process=lambda: SimpleNamespace(cpu_affinity=lambda: list(state.allowed)),
    )
    monkeypatch.setattr(threads, "time", clock)
    monkeypatch.setattr(threads, "psutil", system)
    monkeypatch.setattr(threads.joblib, "cpu_count", lambda: state.quota)
    state.work = work
    return state


def test_it_gives_way_to_other_processes_and_comes_back(machine):
    machine.allowed, found = (0, 1), []
    governor = threads.Governor(None)
    for own, *shares in [(1, 1, 0), (2, 1, 1), (1.3, 1, 1), (1, 1, 1), (1, 1, 0.1), (0.3, 1, 1)]:
        machine.work(own, *shares)
        found.append(governor.free_cores())
    assert found == [2, 2, 1, 1, 2, 1]


def test_only_the_cores_and_the_quota_that_it_has_count(machine):
    machine.allowed, machine.quota = (4, 5, 6, 7), 3
    governor = threads.Governor(None)
    machine.work(1, 1, 1, 1, 1, 1)
    assert governor.free_cores() == 3
    machine.work(1, 0, 0, 0, 0, 1, 1, 1)
    assert governor.free_cores() == 2


@pytest.mark.parametrize(("width", "torchs"), [(128, 1), (129, 4)])
def test_torch_is_held_for_small_layers_and_always_released(machine, width, torchs):
    governor = threads.Governor([torch.empty(width, width)])
    machine.work(1, 1)
    with pytest.raises(KeyError), governor.governing():  # noqa: PT012
        assert (torch.get_num_threads(), threads.kernel_threads()) == (torchs, 4)
        raise KeyError
    assert torch.get_num_threads() == threads.kernel_threads() == 4


def test_this_machine_can_be_read():
    reading = threads.read_load()
    assert 1 <= reading.cores <= os.cpu_count()


@pytest.mark.parametrize(
    ("algorithm", "memory"),
    [(PPO, None), *(pytest.param(a, "lstm", marks=pytest.mark.slow) for a in (PPO, TRPO))],
)
def test_a_run_is_the_same_to_the_bit_under_any_load(algorithm, memory, monkeypatch):
    def train(*free):
        turns, teams = itertools.cycle(free), set()
        monkeypatch.setattr(threads.Governor, "free_cores", lambda _: next(turns))
        monkeypatch.setattr(launch, "kernel_threads", lambda: teams.add(n := ours()) or n)
        torch.manual_seed(0)
        env = make_env("CartPole-v1", num_envs=200, seed=0)
        pair = make_actor(env, memory=memory, sparsity=0.5), make_critic(env, memory=memory)
        trainer = Trainer(algorithm(*pair), env, frames_per_batch=1600)
        list(trainer.iterate(4800))
        assert (teams, trainer.backend) == ({*free}, "numba")
        return trainer.agent.parameters()

    ours = threads.kernel_threads
    torch.testing.assert_close(train(1), train(2, 1, 3), atol=0, rtol=0)


def test_a_forked_child_keeps_out_of_its_parents_pool(monkeypatch):
    launch.team(10**9)
    monkeypatch.setattr(os, "getpid", lambda: -1)
    assert launch.team(10**9) == (1, 1)
