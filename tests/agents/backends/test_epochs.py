import copy
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import Toy, later_batch, networks

from sparsefly.agents import PPO, TRPO
from sparsefly.agents.backends import Backend
from sparsefly.agents.backends.cpu import epochs
from sparsefly.agents.seam import using

BACKENDS = {True: Backend(), False: Backend(is_eager=True)}


@pytest.fixture
def stored(monkeypatch):
    """The agents that the compiled epochs have served."""
    agents, start = [], epochs._Epochs._start
    monkeypatch.setattr(
        epochs._Epochs, "_start", lambda e, *rest: agents.append(e._agent) or start(e, *rest)
    )
    return agents


@given(
    discrete=st.booleans(),
    sparsity=st.sampled_from([0.0, 0.6]),
    activation=st.sampled_from(["tanh", "relu"]),
    memory=st.sampled_from([0, 1, 2]),
    size=st.sampled_from([None, 7, 54]),
    algorithm=st.sampled_from(
        [
            partial(PPO, entropy_weight=0.02, weight_decay=0.3, recompute_advantages=True),
            partial(PPO, max_grad_norm=None, value_weight=0.1, clip=0.02),
            partial(PPO, max_kl=2e-3, epochs=8),
            partial(TRPO, damping=1.0),
        ]
    ),
)
def test_it_equals_torchs_adam_on_plain_gradients(
    stored, discrete, sparsity, activation, memory, size, algorithm
):
    torch.manual_seed(0)
    env = Toy(discrete=discrete)
    lstm = {"memory": "lstm", "memory_layers": memory} if memory else {}
    pair = networks(env, sparsity=sparsity, activation=activation, **lstm)
    pair = pair[0], networks(env)[1] if memory == 2 else pair[1]
    batch = later_batch(env, pair[0])
    results = []
    for compiled in (True, False):
        agent = algorithm(*copy.deepcopy(pair), minibatch_size=size, learning_rate=3e-3)
        torch.manual_seed(1)
        with using(BACKENDS[compiled]):
            metrics = [agent.update(batch, progress) for progress in (0.0, 0.5)]
        assert (agent in stored) == compiled
        figures = [{k: v for k, v in each.items() if k != "cg_residual"} for each in metrics]
        state, trained = agent.state_dict(), agent.optimizers[0].param_groups[0]["params"]
        results.append([state["actor"], state["critic"], state["optimizers"][0]["state"]])
        results[-1] += [figures, [p.grad for p in trained]]
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-3)


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(stored):
    env = Toy()
    agent = PPO(*networks(env), epochs=1)
    agent.update(batch := later_batch(env, agent.actor))
    batch["next", "reward"][0, 0] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        agent.update(batch)
    assert stored.count(agent) == 2
    assert all(p.isfinite().all() for p in agent.optimizers[0].param_groups[0]["params"])
