"""What can be shown about the GPU path without a GPU. The `meta` device holds no values."""

import pytest
import torch
from torch import distributions as D
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sparsefly.agents import PPO, TRPO, Fisher, TrustRegion, make_actor, make_critic
from sparsefly.agents.backends import acting, cell_node, guards, linearization
from sparsefly.collectors import make_collector
from sparsefly.envs import make_env


class Operators(TorchDispatchMode):
    """Records operators, in backward passes too, and refuses those that mix devices."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.ndim]
        assert len({tensor.device for tensor in tensors}) <= 1, f"{func} mixes devices"
        result = func(*args, **(kwargs or {}))
        if tensors and isinstance(result, torch.Tensor) and "copy" in func.__name__:
            assert result.device == tensors[0].device, f"{func} moves data between devices"
        self.names.add(func.__name__)
        return result


class Reads(TorchFunctionMode):
    """Answers `tolist`, the one way in which an update may read the device, and counts the calls.

    Any other read raises on the meta device.
    """

    def __init__(self, *answers):
        super().__init__()
        self.answers, self.count = list(answers), 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not torch.Tensor.tolist:
            return func(*args, **(kwargs or {}))
        self.count += 1
        answer = self.answers.pop(0) if self.answers else []
        return answer + [0.0] * (len(args[0]) - len(answer))


@pytest.fixture(params=["plain code", "fast paths"])
def either_form(request, monkeypatch):
    """The fast paths would step aside for the modes that watch them here."""
    if request.param == "fast paths":
        for module in (acting, guards, linearization, cell_node):
            monkeypatch.setattr(module, "require_plain_torch", lambda device: None)


def on_meta(task, algorithm, memory, **settings):
    env = make_env(task, num_envs=3, seed=0, device="meta")
    options = {"hidden": (4,), "memory": memory, "sparsity": 0.5}
    example = make_env(task)
    actor, critic = make_actor(example, **options), make_critic(example, **options)
    agent = algorithm(actor.to("meta"), critic.to("meta"), minibatch_size=6, **settings)
    return agent, make_collector(env, agent.actor, frames_per_batch=6)


@pytest.mark.usefixtures("either_form")
@pytest.mark.parametrize(
    ("task", "memory"), [("plume", None), ("plume_memory", "lstm"), ("homing", "lstm")]
)
def test_trpo_reads_the_device_once_a_trial_and_never_before(task, memory):
    agent, collector = on_meta(task, TRPO, memory, cg_steps=2, critic_epochs=1, fisher_fraction=0.7)
    too_far, good = [1.0, 1.0, 1.0, 1.0, 0.0], [0.001, 1.0, 1.0, 1.0, 0.0]
    with Operators(), Reads(too_far, too_far, good) as reads:
        batch = collector.collect()
        assert reads.count == 0
        metrics = agent.update(batch)
    assert metrics["backtracks"] == 2
    assert reads.count == 3  # the figures for the log come with the first


@pytest.mark.usefixtures("either_form")
def test_ppo_reads_the_device_only_for_its_log():
    agent, collector = on_meta("plume_memory", PPO, "lstm", epochs=1)
    with Operators(), Reads() as reads:
        agent.update(collector.collect())
    assert reads.count == 1


def fused(names):
    return {name for name in names if any(part in name for part in ("rnn", "lstm", "gru"))}


@pytest.mark.usefixtures("either_form")
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_no_fused_rnn_operator_is_differentiated_at_all(kind, device):
    core, x = kind(3, 4, device=device), torch.zeros(3, 2, 3, device=device)

    def distribution():
        return D.Normal(core(x)[0], x.new_ones(()), validate_args=False)

    vector = torch.ones(sum(p.numel() for p in core.parameters()), device=device)
    with Operators() as operators:
        product = Fisher(core, distribution) @ vector
    assert product.device == vector.device
    assert not fused(operators.names)
    if device == "meta":
        with Operators(), Reads([0.001, 1.0, 1.0, 1.0, 0.0]) as reads:
            assert TrustRegion(cg_steps=2).step(core, distribution, lambda d: d.mean.sum()).accepted
        assert reads.count == 1


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs a fused CPU LSTM")
def test_the_checks_above_can_fail():
    with Operators() as operators:
        nn.LSTM(3, 4)(torch.zeros(3, 2, 3))[0].sum().backward()
    assert fused(operators.names)
    with Operators(), pytest.raises(AssertionError, match="mixes devices"):
        torch.ones(2, device="meta").mul_(torch.ones(2))
