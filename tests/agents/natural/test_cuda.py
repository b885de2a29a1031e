"""Run with `pytest -m cuda`. These need neither MLflow nor Hydra."""

import copy
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import distributions as D
from torch import nn

from sparsefly.agents import PPO, TRPO, Fisher, GradualPruning, make_actor, make_critic
from sparsefly.collectors import make_collector
from sparsefly.envs import make_env
from sparsefly.training import Trainer

pytestmark = pytest.mark.cuda


def gaussian(core, x):
    mean, log_std = core(x)[0].chunk(2, -1)
    return D.Normal(mean, log_std.exp(), validate_args=False)


@contextmanager
def syncs():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")  # such as the notice that this mode is a prototype
        torch.cuda.set_sync_debug_mode("warn")
        warnings.filterwarnings("always", "called a synchronizing")
        try:
            yield caught
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_the_product_works_where_double_backward_fails_under_cudnn(kind):
    core, x = kind(3, 8).double(), torch.randn(5, 4, 3, dtype=torch.float64)
    on_gpu, x_gpu = copy.deepcopy(core).cuda(), x.cuda()
    entropy = gaussian(on_gpu, x_gpu).entropy().square().mean()
    slopes = torch.autograd.grad(entropy, list(on_gpu.parameters()), create_graph=True)
    with pytest.raises(RuntimeError, match=r"(?i)cudnn"):
        sum(slope.sum() for slope in slopes).backward()

    vector = torch.randn(sum(p.numel() for p in core.parameters()), dtype=torch.float64)
    product = Fisher(on_gpu, lambda: gaussian(on_gpu, x_gpu)) @ vector.cuda()
    assert product.is_cuda
    torch.testing.assert_close(product.cpu(), Fisher(core, lambda: gaussian(core, x)) @ vector)


def test_replayed_products_equal_the_cpus_and_hold_no_more_memory():
    env = make_env("plume_memory", num_envs=16, seed=0, device="cuda")
    actor = make_actor(env, memory="lstm", sparsity=0.5)
    collector, twin = make_collector(env, actor, frames_per_batch=256), copy.deepcopy(actor).cpu()
    size, reserved = sum(p.numel() for p in actor.parameters()), []
    for _ in range(8):
        batches = collector.collect(), collector.collect()
        # Two operators take turns, so that one would show if it wrote over the other's memory.
        pairs = [
            (Fisher.of_actor(actor, b, 0.1), Fisher.of_actor(twin, b.cpu(), 0.1)) for b in batches
        ]
        vectors = torch.randn(4, size)
        products = [[on_gpu @ vector.cuda() for on_gpu, _ in pairs] for vector in vectors]
        expected = [[on_cpu @ vector for _, on_cpu in pairs] for vector in vectors]
        torch.testing.assert_close(products, expected, atol=1e-4, rtol=1e-4, check_device=False)
        assert pairs[0][0]._replay is not None
        with pytest.raises(ValueError, match="must be flat"):
            pairs[0][0] @ torch.ones(1, device="cuda")
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[3]


def test_trpo_waits_only_for_its_trials_and_agrees_with_the_cpu():
    env = make_env("plume_memory", num_envs=64, seed=0, device="cuda")
    pair = make_actor(env, memory="lstm", sparsity=0.5), make_critic(env, memory="lstm")
    agent, twin = TRPO(*pair), TRPO(*(copy.deepcopy(module).cpu() for module in pair))
    collector = make_collector(env, agent.actor, frames_per_batch=64 * 32)
    TRPO(*copy.deepcopy(pair)).update(collector.collect())  # the self-checks read the device
    with syncs() as caught:
        batch = collector.collect()
        assert not [(warning.filename, warning.lineno) for warning in caught]
        metrics = agent.update(batch)
    assert len(caught) <= metrics["backtracks"] + 2
    on_cpu = twin.update(batch.cpu())
    assert metrics["actual_improvement"] == pytest.approx(on_cpu["actual_improvement"], rel=0.02)


@pytest.mark.parametrize("algorithm", [PPO, TRPO])
def test_a_sparse_actor_learns_to_hover_on_the_gpu(algorithm):
    env = make_env("hover", num_envs=256, seed=0, device="cuda")
    agent = algorithm(make_actor(env), make_critic(env))
    trainer = Trainer(agent, env, schedules=[GradualPruning(0.5)])
    untrained = trainer.evaluate().mean_return
    *_, last = trainer.iterate(500_000)
    assert (trainer.backend, trainer.backend_notes) == ("cuda", [])
    assert last.actor_sparsity == pytest.approx(0.5, abs=1e-3)
    assert trainer.evaluate().mean_return > 1.5 * abs(untrained)
